// What needs a person, what is broken, and what the fleet did about it. `wvm console` has worked all of that out.

import { h, mount } from "./dom.js";
import { incidentItem } from "./incidents.js";
import { FleetMap } from "./map.js";
import { banner, card, clock, empty, gaugeLink, item, list, loaded, prose } from "./parts.js";
import { runItem } from "./runs.js";

const RUNS_SHOWN = 6;

/** @type {(href: string, figure: string | number, words: string, tone: Tone | false) => View} */
const tile = (href, figure, words, tone) =>
  h("a", { href, class: `card tile ${tone || ""}` }, h("strong", "", figure), words);

/** @type {(overview: Overview) => View} */
function tiles({ hosts, open_count: open, activity }) {
  const answering = hosts.filter((host) => host.answers).length;
  const underWay = activity ? `${activity.unfinished.length}${activity.has_more_unfinished ? "+" : ""}` : "?";
  return h(
    "div",
    "tiles",
    tile("#/names?query=/hosts/*", `${answering} / ${hosts.length}`, "hosts answer", answering < hosts.length && "bad"),
    tile("#/incidents?show=open", open, open === 1 ? "incident is open" : "incidents are open", open > 0 && "bad"),
    tile("#/runs?show=unfinished", underWay, underWay === "1" ? "run is under way" : "runs are under way", false),
    tile(
      "#/gauges",
      activity?.gauges ?? "?",
      activity?.gauges === 1 ? "gauge is applied" : "gauges are applied",
      false,
    ),
  );
}

/** @type {(overview: Overview, isComplete: boolean) => View} */
function troubles(overview, isComplete) {
  const nothing = isComplete ? "Nothing" : "Nothing that is known";
  const needs = [...overview.needs.map(incidentItem), ...overview.runs_in_doubt.map(runItem)];
  return h(
    "div",
    "stack",
    card(
      "Needs you",
      null,
      overview.need_count > 0 ? list(needs, overview.need_count, "#/incidents?show=needs-person") : empty(nothing, ""),
    ),
    card(
      overview.need_count > 0 ? "What else is broken" : "What is broken",
      null,
      overview.broken_count > 0
        ? list(overview.broken.map(incidentItem), overview.broken_count, "#/incidents?show=open")
        : empty(nothing, overview.activity?.gauges === 0 ? "But no gauge is watching yet: `wvm apply` one." : ""),
    ),
  );
}

/** @type {(overview: Overview) => Content} */
function gaps({ gaps, gap_count }) {
  const items = gaps.map(({ gauge, text }) => item(gauge + text, [gauge && [gaugeLink(gauge), ": "], prose(text)]));
  return gap_count > 0 && card("What is not looked after", null, list(items, gap_count, "#/gauges"));
}

/** @type {(overview: Overview, isComplete: boolean) => View} */
function latestRuns({ activity }, isComplete) {
  const aside = h(
    "span",
    "dim",
    activity && ["as of ", clock(activity.as_of), " · "],
    h("a", { href: "#/runs" }, "All runs"),
  );
  const runs = activity?.latest.slice(0, RUNS_SHOWN).map(runItem) ?? [];
  const none = isComplete
    ? empty("No runs yet", "A gauge dispatches one when it sees trouble, or you can launch one.")
    : empty("No runs are known", "");
  return card("What the fleet did", aside, runs.length > 0 ? list(runs, 0) : none);
}

/** @param {Visit} visit */
export function OverviewPage({ fleet }) {
  const isCurrent = !fleet.error;
  // The banner above every page says why what was loaded is out of date.
  return loaded(fleet.data ? { data: fleet.data } : fleet, (overview) => {
    const isComplete = isCurrent && overview.doubts.length === 0;
    const headline = isCurrent ? overview.headline : { text: "The fleet's condition is not known", tone: "bad" };
    return [
      h("h1", `headline ${headline.tone}`, headline.text),
      h(
        "div",
        isCurrent ? "stack" : "stack stale",
        overview.doubts.map((doubt) => banner("warn", doubt)),
        tiles(overview),
        h(
          "div",
          "columns",
          troubles(overview, isComplete),
          h("div", "stack", gaps(overview), latestRuns(overview, isComplete)),
        ),
        mount(FleetMap, { hosts: overview.hosts, activity: overview.activity }),
      ),
    ];
  });
}
