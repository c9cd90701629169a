// The hosts, grouped by a label, and the worklets that move between them.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { h, mount } from "./dom.js";
import { badge, card, count } from "./parts.js";

/** Past this many, a host that is well is a square with no name. So is any other, past this many of those. */
const NAMED = 60;
const MOST_GROUPS = 24;
const HOP = 600;

/** The label that most hosts have, of those that part them into a few groups. @type {(hosts: HostLine[]) => string | undefined} */
function grouping(hosts) {
  const labels = Map.groupBy(
    hosts.flatMap((host) => Object.entries(host.labels)),
    ([key]) => key,
  );
  const keys = [...labels].map(([key, uses]) => ({
    key,
    rank: key === "role" ? Infinity : uses.length,
    groups: new Set(uses.map(([, value]) => value)).size,
  }));
  keys.sort((a, b) => b.rank - a.rank);
  return (keys.find(({ groups }) => groups > 1 && groups <= MOST_GROUPS) ?? keys.find(({ groups }) => groups === 1))
    ?.key;
}

/** @type {(host: HostLine, isSquare: boolean) => View} */
function hostLink({ name, state }, isSquare) {
  const isWell = state.tone === "good";
  const attributes = {
    key: name,
    class: `host ${state.tone}${isSquare ? " square" : ""}`,
    href: `#/incidents?host=${name}`,
    title: `${name}: ${state.text}`,
    // A thousand stops for the Tab key would be a trap.
    tabindex: isSquare ? -1 : undefined,
    "data-host": name,
  };
  return h("a", attributes, !isSquare && [name, !isWell && h("span", "toned", state.text)]);
}

/**
 * A hop takes milliseconds, so a run is walked again at a pace that can be seen. `shown` counts the stops that need no walk.
 * @param {{run: RunLine, shown: number}} props
 */
function Traveller({ run, shown }) {
  const first = run.stop_count - run.stops.length;
  const [reached, setReached] = useState(shown);
  const dot = useRef(/** @type {HTMLElement | null} */ (null));
  const place = Math.min(Math.max(reached, first), run.stop_count);
  const host = run.stops[Math.min(place - first, run.stops.length - 1)];
  useEffect(() => {
    const timer = place < run.stop_count ? setTimeout(() => setReached(place + 1), HOP) : undefined;
    return () => clearTimeout(timer);
  }, [place, run.stop_count]);
  useLayoutEffect(() => {
    const box = dot.current?.parentElement?.querySelector(`[data-host="${CSS.escape(host)}"]`);
    if (!dot.current || !(box instanceof HTMLElement)) return;
    dot.current.style.translate = `${box.offsetLeft + box.offsetWidth - 11}px ${box.offsetTop - 6}px`;
  });
  if (run.ended && place === run.stop_count) return null;
  const title = `${run.name}: ${run.badge.text}, on ${host}`;
  return h("a", { ref: dot, class: `traveller ${run.badge.tone}`, href: `#/runs/${run.id}`, title, "data-at": host });
}

/** @param {{hosts: HostLine[], activity: Activity | null}} props */
export function FleetMap({ hosts, activity }) {
  const [opened] = useState(Date.now());
  const key = grouping(hosts);
  const groups = Map.groupBy(hosts, ({ labels }) => (!key ? "all" : labels[key] ? `${key}=${labels[key]}` : "others"));
  const unwell = hosts.filter((host) => host.state.tone !== "good").length;
  const isSquare = (/** @type {HostLine} */ host) => (host.state.tone === "good" ? hosts.length : unwell) > NAMED;
  const drawn = [...groups].map(([name, members]) => {
    const links = members.map((host) => hostLink(host, isSquare(host)));
    const title = h("h3", "", `${name} · ${count(members.length, "host")}`);
    return h(
      "div",
      { key: name, class: "group" },
      title,
      h("div", hosts.length > NAMED ? "hosts dense" : "hosts", links),
    );
  });
  const runs = new Map([...(activity?.latest ?? []), ...(activity?.unfinished ?? [])].map((run) => [run.id, run]));
  const travellers = [...runs.values()].map((run) =>
    mount(Traveller, { key: run.id, run, shown: Date.parse(run.launched) < opened ? run.stop_count : 0 }),
  );
  const legend = h(
    "div",
    "row",
    badge({ text: "up", tone: "good" }),
    badge({ text: "in trouble or not answering", tone: "warn" }),
    badge({ text: "down or needs a person", tone: "bad" }),
    h("span", "dim", "A dot on a host is a worklet"),
  );
  return card("Fleet", legend, h("div", "frame", h("div", "map", drawn), travellers));
}
