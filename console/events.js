// The latest events, and those that come. Wherever some may have been missed, the list says so.

import { useEffect, useState } from "preact/hooks";
import { ask, isMistake, pause, reason, Refusal, search, usePolled } from "./api.js";
import { h, mount } from "./dom.js";
import { field, filters, input } from "./forms.js";
import { banner, clip, clock, empty, json, loaded, prose, row, some, table, unanswered } from "./parts.js";

const KEPT = 200;
const HISTORY = 50;
const BETWEEN_DELIVERIES = 250;
const BETWEEN_TRIES = 1000;
/** A host answers within `WAIT` even if nothing has come, so one that has not by `PATIENCE` is hanging. */
const WAIT = "3s";
const PATIENCE = 8000;

/** @typedef {{id: string, events: CloudEvent[], dropped: number, problems: string[], unreachable: string[]}} Delivery */
/** @typedef {{type: string | null, host: string | null, condition: string | null}} Filter */
/** An event, or a note of some that are missing. @typedef {{key: string, time: number, event?: CloudEvent, note?: Content}} Line */

/** @type {(event: CloudEvent) => Line} */
const eventLine = (event) => ({ key: `${event.source}/${event.id}`, time: Date.parse(event.time), event });

/** @type {(note: Content) => Line} */
const noteLine = (note) => ({ key: crypto.randomUUID(), time: Date.now(), note });

/** @type {(delivery: Delivery) => Line[]} */
function linesOf({ events, dropped, problems, unreachable }) {
  const notes = problems.map(prose);
  const lost = dropped + Math.max(0, events.length - KEPT);
  if (lost > 0) notes.push(`${lost} events came too quickly to be shown. Narrow the filter.`);
  if (unreachable.length > 0) notes.push(`No answer from ${some(unreachable)}, whose events are missing.`);
  return [...events.slice(-KEPT).map(eventLine), ...notes.map(noteLine)];
}

/** The lines of both in the order of their times, each once. @type {(known: Line[], more: Line[]) => Line[]} */
function merge(known, more) {
  const lines = new Map([...more, ...known].map((line) => [line.key, line]));
  return [...lines.values()].sort((a, b) => a.time - b.time).slice(-KEPT);
}

/** Subscribes, and gives what hosts still have of the past. @type {(filter: Filter, from: string[], count: number) => Promise<{id: string, lines: Line[]}>} */
async function subscribe({ type, host, condition }, from, count) {
  const terms = [
    type && `event.type == ${JSON.stringify(type)}`,
    host && `event.host == ${JSON.stringify(host)}`,
    condition && `(${condition})`,
  ];
  const when = terms.filter(Boolean).join(" && ") || null;
  /** @type {Delivery} */
  const delivery = await ask("api/v1/subscriptions", { from, when, follow: true }, AbortSignal.timeout(PATIENCE));
  // Hosts judge a condition as events come, so it cannot be asked of the past.
  const path = `api/v1/events?${search({ type, host, limit: String(count) })}`;
  /** @type {{events: CloudEvent[]}} */
  const past = condition ? { events: [] } : await ask(path, undefined, AbortSignal.timeout(PATIENCE));
  return { id: delivery.id, lines: [...past.events.map(eventLine), ...linesOf(delivery)] };
}

/** @type {(filter: Filter, since: number) => Line} */
function gapLine(filter, since) {
  const filled = filter.condition ? "" : " What the hosts still had of that time has been filled in.";
  return noteLine(["The tail was broken off from ", clock(since), " until now, so events may be missing.", filled]);
}

/** Follows events for as long as the page is shown. @type {(filter: Filter, from: string[]) => {lines?: Line[], error?: unknown}} */
function useTail(filter, from) {
  const [lines, setLines] = useState(/** @type {Line[] | undefined} */ (undefined));
  const [error, setError] = useState(/** @type {unknown} */ (undefined));
  const [heard] = useState({ at: 0 });
  useEffect(() => {
    const leaving = new AbortController();
    const follow = async () => {
      let id = "";
      while (!leaving.signal.aborted) {
        try {
          /** @type {Line[]} */
          let more;
          if (id) {
            const signal = AbortSignal.any([leaving.signal, AbortSignal.timeout(PATIENCE)]);
            more = linesOf(await ask(`api/v1/subscriptions/${id}?wait=${WAIT}`, undefined, signal));
          } else {
            const begun = await subscribe(filter, from, heard.at ? KEPT : HISTORY);
            id = begun.id;
            more = heard.at ? [...begun.lines, gapLine(filter, heard.at)] : begun.lines;
          }
          heard.at = Date.now();
          setLines((known) => merge(known ?? [], more));
          setError(undefined);
          await pause(BETWEEN_DELIVERIES);
        } catch (error) {
          const hasLapsed = Boolean(id) && error instanceof Refusal && error.status === 404;
          id = "";
          if (hasLapsed || leaving.signal.aborted) continue;
          setError(error);
          if (isMistake(error)) return;
          await pause(BETWEEN_TRIES);
        }
      }
    };
    follow();
    return () => leaving.abort();
  }, [from.join()]);
  return { lines, error };
}

/** @type {(line: Line) => View} */
function lineRow({ key, time, event, note }) {
  if (!event) return h("tr", { key }, h("td", "dim", clock(time)), h("td", { colspan: 3, class: "gap" }, note));
  const data = h("code", "dim", clip(JSON.stringify(event.data ?? null), 140));
  return row(key, [
    h("span", "dim", clock(time)),
    h("span", "", event.host),
    h("code", "", clip(event.type, 60)),
    h("details", "", h("summary", "", data), json(event)),
  ]);
}

/** @param {{filter: Filter, from: string[], isHeld: boolean}} props */
function Tail({ filter, from, isHeld }) {
  const { lines, error } = useTail(filter, from);
  const [shown] = useState({ lines });
  if (!isHeld) shown.lines = lines;
  if (!shown.lines) return loaded({ error }, () => null);
  const isFiltered = Object.values(filter).some(Boolean);
  const advice = isFiltered
    ? "No event has matched yet."
    : "Events show here as they come. `wvm emit hello` raises one.";
  const rows = shown.lines.toReversed().map(lineRow);
  return [
    Boolean(error) && banner("bad", h("strong", "", "The tail is broken off. "), prose(reason(error))),
    h(
      "div",
      "card events",
      rows.length > 0 ? table(["Time", "Host", "Type", "Data"], rows) : !error && empty("Listening", advice),
    ),
  ];
}

/** @param {Visit} visit */
export function EventsPage({ query, pause, fleet }) {
  const given = (/** @type {string} */ name) => query.get(name)?.trim() || null;
  const filter = { type: given("type"), host: given("host"), condition: given("when") };
  const [isHeld, setHeld] = useState(false);
  // A type names its own source. Without one, hosts would send only alerts and events, and no samples.
  const sources = async () => {
    if (filter.type) return [];
    /** @type {GaugeList} */
    const { gauges } = await ask("api/gauges");
    return [
      "alerts",
      "events",
      ...gauges.flatMap((gauge) => gauge.active_probes.map((probe) => `${gauge.name}/${probe}`)),
    ];
  };
  const { data, error } = usePolled(sources, () => 5 * pause);
  const hold = h("button", { "aria-pressed": isHeld, onClick: () => setHeld(!isHeld) }, isHeld ? "Resume" : "Pause");
  return [
    h("div", "row apart", h("h1", "", "Events"), hold),
    filters(
      "events",
      field("Type", input("type", filter.type, "any")),
      field("Host", input("host", filter.host, "any")),
      h("div", "grow", field("Condition", input("when", filter.condition, "event.data.status >= 500"))),
    ),
    unanswered((fleet.data?.hosts ?? []).flatMap((host) => (host.answers ? [] : host.name))),
    loaded(data ? { data } : { error }, (from) => mount(Tail, { filter, from, isHeld })),
  ];
}
