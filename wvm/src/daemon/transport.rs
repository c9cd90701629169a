//! The daemon's real transport: mutual TLS to members, and HTTPS to registries.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt as _, TryFutureExt as _, future::BoxFuture};
use http::Method;
use wvm_fleet::{Link, LinkError, Links, Member, Reply};
use wvm_node::{Connection, Transport};
use wvm_registry::oci::{self, Address};
use wvm_types::{Digest, Name};

pub struct TlsTransport(pub Arc<Links>);

struct TlsConnection(Link);

fn boxed(link: Link) -> Box<dyn Connection> {
    Box::new(TlsConnection(link))
}

impl Transport for TlsTransport {
    fn connect<'a>(&'a self, member: &'a Member) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>> {
        self.0.to_member(member).map_ok(boxed).boxed()
    }

    fn connect_live<'a>(&'a self, member: &'a Member) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>> {
        self.0.to_live_member(member).map_ok(boxed).boxed()
    }

    fn connect_to<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>> {
        self.0.to_address(address).map_ok(boxed).boxed()
    }

    fn drop_revoked(&self) {
        self.0.drop_revoked();
    }

    fn is_live(&self, member: &Member) -> bool {
        self.0.is_live(member)
    }

    fn relayed_hosts(&self) -> Vec<Name> {
        self.0.relay().hosts()
    }

    fn download<'a>(
        &'a self,
        registry: &'a Address,
        digest: Digest,
    ) -> BoxFuture<'a, Result<Bytes, wvm_registry::Error>> {
        oci::blob(registry, digest).boxed()
    }
}

impl Connection for TlsConnection {
    fn request<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        body: Bytes,
        limit: Duration,
    ) -> BoxFuture<'a, Result<Reply, LinkError>> {
        self.0.request(method, path, body, limit).boxed()
    }
}
