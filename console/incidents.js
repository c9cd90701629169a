// The list of incidents, and one with its timeline.

import { ask, usePolled } from "./api.js";
import { h } from "./dom.js";
import { field, filters, input, order, paging, select } from "./forms.js";
import {
  badge,
  banner,
  between,
  card,
  clock,
  empty,
  facts,
  gaugeLink,
  item,
  json,
  list,
  loaded,
  prose,
  some,
  span,
  unanswered,
  when,
} from "./parts.js";

const EVERY = 2000;
/** @type {Record<string, Tone>} */
const TONES = {
  tripped: "warn",
  held: "warn",
  blind: "warn",
  approval: "warn",
  dispatched: "busy",
  rerun: "busy",
  succeeded: "good",
  recovered: "good",
  up: "good",
  blocked: "bad",
  failed: "bad",
  "in-doubt": "bad",
  undelivered: "bad",
  down: "bad",
  stopped: "bad",
};

/** @type {(incident: IncidentLine) => View} */
export function incidentItem({ id, summary, badge: state, hosts, opened, closed, note }) {
  const title = h("a", { href: `#/incidents/${id}` }, h("strong", "", summary.replaceAll("`", "")));
  const about = [hosts.length > 0 && `${some(hosts)} · `, when(opened), closed && `, for ${between(opened, closed)}`];
  return item(id, title, badge(state), [about, note && [" · ", prose(note)]]);
}

/** @type {(summary: IncidentSummary) => string} */
function summarise({ count, open, needing_person, repaired_alone, median_ms_to_repair }) {
  const median = median_ms_to_repair === null ? "" : ` (in ${span(median_ms_to_repair)} at the median)`;
  return `${count} in all: ${repaired_alone} repaired alone${median}, ${open} open, ${needing_person} in need of a person.`;
}

/** @param {Visit} visit */
export function IncidentsPage({ query }) {
  /** @type {Polled<IncidentList>} */
  const polled = usePolled(
    () => ask(`api/incidents?${query}`),
    () => EVERY,
  );
  const draw = (/** @type {IncidentList} */ { incidents, unreachable, unrecorded, next, summary }) => {
    const isComplete = unreachable.length + unrecorded.length === 0;
    const none = empty(
      isComplete ? "No incidents" : "No incidents are known",
      query.size > 0 ? "Widen the filter." : "",
    );
    return [
      unanswered(unreachable),
      unrecorded.length > 0 && banner("warn", `wvm 0.1 records no incidents, so upgrade ${some(unrecorded)}.`),
      summary.count > 0 && h("p", "dim", summarise(summary)),
      h("div", "card", incidents.length > 0 ? list(incidents.map(incidentItem), 0) : none),
      paging("incidents", query, next),
    ];
  };
  return [
    h("h1", "", "Incidents"),
    filters(
      "incidents",
      field("Show", select("show", [["", "all"], "open", ["needs-person", "in need of a person"]], query.get("show"))),
      field("Host", input("host", query.get("host"), "any")),
      field("Since", input("since", query.get("since"), "such as 12h")),
    ),
    loaded(polled, draw),
  ];
}

/** @type {(incident: Incident) => View} */
function timeline({ timeline: entries, opened }) {
  const items = entries.map(({ at, host, kind, text, sample }) =>
    item(at + host + text, prose(text), badge({ text: kind.replace("-", " "), tone: TONES[kind] ?? "plain" }), [
      h("p", "", clock(at), `, after ${between(opened, at)}, on ${host}`),
      sample !== undefined && h("details", "", h("summary", "", "The sample"), json(sample)),
    ]),
  );
  return h("ol", "list", items);
}

/** @type {(need: Need) => View} */
function needBanner({ text, command, run }) {
  const advice = !command.startsWith("wvm incidents show") && h("p", "dim", "In a terminal: ", h("code", "", command));
  return h(
    "div",
    "banner bad row apart",
    h("div", "", h("p", "", h("strong", "", "Needs a person: "), prose(text)), advice),
    run && h("a", { class: "button", href: `#/runs/${run}` }, "Go to the run"),
  );
}

/** @type {(incident: Incident) => View} */
function about({ id, hosts, gauge, rule, key, opened, closed, runs, ms_to_notice, ms_to_repair }) {
  return facts([
    ["Incident", h("code", "", id)],
    ["Hosts", hosts.join(", ")],
    [rule ? "Rule" : "Gauge", gauge && [gaugeLink(gauge), rule && ` / ${rule}`]],
    ["Key", key && h("code", "", key)],
    ["Opened", [clock(opened), ", ", when(opened)]],
    ["Closed", closed && [clock(closed), ", ", when(closed)]],
    ["Noticed in", ms_to_notice !== null && span(ms_to_notice)],
    ["Repaired in", ms_to_repair !== null && span(ms_to_repair)],
    ["Runs", runs.length > 0 && prose(runs.join(" "))],
  ]);
}

/** @param {Visit} visit */
export function IncidentPage(visit) {
  const path = `api/incidents/${visit.id}`;
  /** @type {Polled<{badge: Badge, incident: Incident}>} */
  const polled = usePolled(
    () => ask(path),
    () => EVERY,
  );
  const acknowledge = () =>
    visit.open({
      title: "Take this incident on",
      content: [
        h("p", "", "It then needs nobody else, and its page is resolved. This repairs nothing."),
        field("Note", input("note"), "What you have done or will do, for the timeline"),
      ],
      verb: "Acknowledge",
      send: ({ note }) => order(visit, `${path}/acknowledgement`, { note: note || null }),
    });
  return loaded(polled, ({ badge: state, incident }) => [
    h(
      "div",
      "row apart",
      h("div", "row", h("h1", "", prose(incident.summary)), badge(state)),
      incident.needs_person && visit.me.powers.includes("run") && h("button", { onClick: acknowledge }, "Acknowledge"),
    ),
    incident.needs.map(needBanner),
    h("div", "columns uneven", card("Timeline", null, timeline(incident)), card("About", null, about(incident))),
  ]);
}
