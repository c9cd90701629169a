// The list of runs, a page at a time.

import { ask, usePolled } from "./api.js";
import { h } from "./dom.js";
import { field, filters, input, paging, select } from "./forms.js";
import { badge, between, empty, item, loaded, prose, row, table, unanswered, when } from "./parts.js";

/** @type {(string | [string, string])[]} */
const SHOWN = [
  ["", "all"],
  "unfinished",
  ["failed,rolled-back,undo-failed,expired", "any failure"],
  "running",
  "waiting",
  ["in-doubt", "in doubt"],
  "succeeded",
  "failed",
  ["rolled-back", "rolled back"],
  ["undo-failed", "undo failed"],
  "cancelled",
  "expired",
];

/** @type {(run: RunLine) => View} */
const runLink = (run) => h("a", { href: `#/runs/${run.id}` }, h("strong", "", run.name), run.dry_run && " (dry run)");

/** @type {(run: RunLine) => View} */
export const runItem = (run) =>
  item(run.id, [runLink(run), " ", h("span", "dim", when(run.launched))], badge(run.badge), prose(run.note));

/** @type {(run: RunLine) => View} */
const runRow = (run) =>
  row(run.id, [
    runLink(run),
    badge(run.badge),
    when(run.launched),
    run.ended && h("time", "dim", between(run.launched, run.ended)),
    h("span", "dim", prose(run.note)),
  ]);

/** @type {(page: RunList, query: URLSearchParams) => View} */
function none({ next, unreachable }, query) {
  if (next) return empty("No run matches so far", "There are older ones to look through.");
  if (unreachable.length > 0) return empty("No runs on the hosts that answered", "");
  if (query.size > 0) return empty("No run matches", "Widen the filter.");
  return empty("No runs yet", "Launch one here or with `wvm run`, or `wvm apply` a gauge.");
}

/** @param {Visit} visit */
export function RunsPage({ query, pause }) {
  /** @type {Polled<RunList>} */
  const polled = usePolled(
    () => ask(`api/runs?${query}`),
    () => pause,
  );
  const heads = ["Worklet", "Status", "Launched", "Took", "About"];
  return [
    h("h1", "", "Runs"),
    filters(
      "runs",
      field("Worklet", input("name", query.get("name"), "any part of its name")),
      field("Status", select("show", SHOWN, query.get("show"))),
      field("Host", input("host", query.get("host"), "any")),
      field("Since", input("since", query.get("since"), "such as 12h")),
    ),
    loaded(polled, (page) => [
      unanswered(page.unreachable),
      h("div", "card", page.runs.length > 0 ? table(heads, page.runs.map(runRow)) : none(page, query)),
      paging("runs", query, page.next),
    ]),
  ];
}
