// The list of runs, a page at a time.

import { ask, keepFresh, search } from "./api.js";
import { h, show } from "./dom.js";
import { badge, empty, field, filters, gist, runLink, select, span, table, unanswered, when } from "./parts.js";

/** @param {Visit} visit */
export async function runsPage({ main, query, signal }) {
  const [name, before, which] = [query.get("name"), query.get("before"), query.get("show")];
  const controls = [field("Worklet", h("input", { name: "name", value: name, placeholder: "any" })), field("Show", select("show", ["all", "unfinished"], which))];
  const [title, form, list] = [h("h1", "", "Runs"), filters("runs", controls), h("div", "stack")];
  const row = (/** @type {Run} */ run) =>
    [runLink(run), badge(run.status), when(run.launched), run.ended && h("time", "dim", span(Date.parse(run.ended) - Date.parse(run.launched))), h("span", "dim", gist(run))];
  await keepFresh(signal, 1500, async () => {
    /** @type {Runs} */
    const page = await ask(`api/v1/runs?${search({ limit: "50", name, before, unfinished: String(which === "unfinished") })}`);
    const link = (/** @type {string} */ text, /** @type {string | null} */ from) => h("a", { class: "button", href: `#/runs?${search({ name, show: which, before: from })}` }, text);
    const nothing = name || which === "unfinished" ? empty("No run matches", "Widen the filter.") : empty("No runs yet", "Launch one here or with `wvm run`, or `wvm apply` a gauge.");
    show(list,
      unanswered(page.unreachable),
      h("div", "card", page.runs.length > 0 ? table(["Worklet", "Status", "Launched", "Took", "About"], page.runs.map(row)) : nothing),
      h("div", "row", before && link("Latest", null), page.next && link("Older", page.next)));
    show(main, title, form, list);
  });
}
