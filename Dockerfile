FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --profile dist --locked --package wvm

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tini && rm -r /var/lib/apt/lists/* \
    && useradd --system --uid 740 --create-home --home-dir /var/lib/wvm wvm
COPY --from=build /source/target/dist/wvm /usr/bin/wvm
USER 740
# `init`, `join` and `serve` keep wvm.toml and the state here.
WORKDIR /var/lib/wvm
VOLUME /var/lib/wvm
EXPOSE 7400
# tini waits for the services that commands leave behind.
ENTRYPOINT ["tini", "--", "wvm"]
CMD ["serve"]
