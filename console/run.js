// One run: why it was launched, where it has been, and what it did there.

import { ask, usePolled } from "./api.js";
import { h } from "./dom.js";
import {
  badge,
  banner,
  between,
  card,
  count,
  empty,
  facts,
  gaugeLink,
  item,
  json,
  loaded,
  prose,
  section,
  some,
  track,
  when,
} from "./parts.js";
import { diagram } from "./route.js";
import { actions, doubt, question } from "./run-actions.js";

const HOPS_SHOWN = 300;
const EVERY = 500;
/** @type {Record<string, Tone>} */
const TONES = { ok: "good", done: "good", undone: "warn", skipped: "plain", withheld: "plain" };

/** @type {(outcome: string) => Badge} */
const outcomeBadge = (outcome) => ({ text: outcome.replace("-", " "), tone: TONES[outcome] ?? "bad" });

/** @type {(call: Call) => View} */
const callRow = (call) =>
  h(
    "div",
    "row",
    h("code", "", call.capability),
    call.effect === "change" && badge({ text: "change", tone: "busy" }),
    badge(outcomeBadge(call.result)),
    call.count > 1 && `${call.count} times`,
  );

/** @type {(hop: Hop, entry: Entry) => Content} */
function hopTitle(hop, { edits }) {
  if (hop.errand === "reroute") return [h("strong", "", "edit"), edits.length > 0 && `: ${edits.join("; ")}`];
  const kind = hop.errand && !hop.step.startsWith("(") ? ` (${hop.errand})` : "";
  return [h("strong", "", `${hop.undo ? "undo " : ""}${hop.step}${kind}`), hop.host && ` on ${hop.host}`];
}

/** @type {(hop: Hop, entry: Entry) => Content} */
function hopDetails(hop, entry) {
  const changes = Object.entries(hop.state_changes ?? {}).map(([key, value]) =>
    value === null ? `${key} was removed` : `${key} = ${value}`,
  );
  const paragraphs = (/** @type {string[] | undefined} */ texts) => texts?.map((text) => h("p", "", prose(text)));
  return [
    section("Error", hop.error && h("p", "lines", prose(hop.error))),
    section("Edits", hop.errand !== "reroute" && entry.edits.length > 0 && paragraphs(entry.edits)),
    section("Adapter calls", hop.calls && h("div", "stack tight", hop.calls.map(callRow))),
    section("Output", hop.output !== null && json(hop.output)),
    section("State changes", changes.length > 0 && h("pre", "", changes.join("\n"))),
    section("Logs", hop.logs && h("pre", { tabindex: 0 }, hop.logs.join("\n"))),
    section("Notes", paragraphs(hop.notes)),
    section("Children", paragraphs(hop.children)),
    section(
      "Receipt",
      h("p", "dim", `Signed by ${entry.signer}, and verified here: `, h("code", "", entry.digest.slice(0, 16))),
    ),
  ];
}

/** @type {(run: Run, hop: Hop, entry: Entry) => View} */
function hopItem(run, hop, entry) {
  const start = Date.parse(run.launched);
  const length = Math.max(1, Date.parse(run.ended ?? run.trail.at(-1)?.ended ?? "") - start);
  const share = (/** @type {string} */ time) => Math.min(1, Math.max(0.001, (Date.parse(time) - start) / length));
  const took = between(hop.started, hop.ended) + (hop.attempts > 1 ? `, ${hop.attempts} attempts` : "");
  const outcome = outcomeBadge(hop.outcome);
  const summary = h(
    "summary",
    "",
    h(
      "span",
      "row apart",
      h("span", "", hopTitle(hop, entry)),
      h("span", "row", h("span", "dim", took), badge(outcome)),
    ),
    track(share(hop.started), share(hop.ended), outcome.tone),
  );
  return h(
    "li",
    { key: entry.digest },
    h("details", { class: "hop wide", open: Boolean(hop.error) }, summary, hopDetails(hop, entry)),
  );
}

/** @type {(page: RunView) => View} */
function timeline({ report: run, entries, badge: status }) {
  const first = Math.max(0, run.trail.length - HOPS_SHOWN);
  const hops = run.trail.slice(first).map((hop, index) => hopItem(run, hop, entries[first + index]));
  const where = run.waiting_for ? ` · ${run.custodian} has the run` : ` on ${run.custodian}`;
  const awaited = run.waiting_for && prose(`It waits for ${run.waiting_for}`);
  const now = run.step && item("now", [h("strong", "", run.step), where], badge(status), awaited);
  const earlier = first > 0 && item("earlier", `${first} earlier ones are in the report.`);
  return hops.length > 0 || now ? h("ol", "list", earlier, hops, now) : empty("No step was run", "");
}

/** @type {(run: Run) => Content} */
function cause({ cause }) {
  if (!cause) return null;
  const events = [...cause.events.filter((event) => event.id !== cause.event.id), cause.event];
  return card(
    "What caused it",
    null,
    h(
      "div",
      "stack tight",
      h("p", "", "Rule ", h("strong", "", cause.rule), " of ", gaugeLink(cause.gauge), " fired."),
      events.map((event) => h("p", "", h("code", "", event.type), ` on ${event.host}, `, when(event.time))),
      json(cause.event.data),
    ),
  );
}

/** @type {(run: Run) => Content} */
function remains({ remains_changed, dry_run }) {
  const changes = remains_changed.map(({ host, changes, step, why }) =>
    h("p", "", `${host}: `, h("code", "", changes.join(", ")), ` by ${step}, since `, prose(why)),
  );
  return changes.length > 0 && !dry_run && banner("bad", h("strong", "", "This remains changed"), changes);
}

/** @type {(run: Run) => View} */
function about(run) {
  const filled = (/** @type {Fields} */ fields) => Object.keys(fields).length > 0 && json(fields);
  const notRun = run.not_run.map(({ step, hosts }) => step + (hosts.length > 0 ? ` on ${some(hosts)}` : ""));
  return card(
    "About",
    null,
    facts([
      ["Run", h("code", "", run.id)],
      ["Launched", [when(run.launched), ` from ${run.origin}`]],
      ["Signed by", run.signer],
      run.ended ? ["Took", between(run.launched, run.ended)] : ["Expires", when(run.expires)],
      ["Parent", run.parent && prose(run.parent)],
      ["Repeats", run.rerun && [prose(run.rerun.of), ` from ${run.rerun.from}`]],
      ["Witnesses", run.witnesses?.join(", ")],
      ["Not run", notRun.join("; ")],
    ]),
    section("Parameters", filled(run.params)),
    section("It returned", run.output !== undefined && json(run.output)),
    section("State", filled(run.state)),
  );
}

/** @param {Visit} visit */
export function RunPage(visit) {
  // Looking for a run that is in doubt, or that no host has, asks every host.
  const every = (/** @type {RunView | undefined} */ page) =>
    page?.report.ended ? Infinity : !page || page.report.status === "in-doubt" ? visit.pause : EVERY;
  const polled = usePolled(() => ask(`api/runs/${visit.id}`), every);
  return loaded(polled, (page) => {
    const run = page.report;
    const title = [h("h1", "", run.name), badge(page.badge), run.dry_run && badge({ text: "dry run", tone: "plain" })];
    return [
      h("div", "row apart", h("div", "row", title), h("div", "row", actions(page, visit))),
      doubt(page, visit) || question(page, visit),
      run.error && banner(page.badge.tone, prose(run.error)),
      remains(run),
      h(
        "div",
        "columns uneven",
        h(
          "div",
          "stack",
          card("Timeline", h("span", "dim", count(run.trail.length, "hop")), timeline(page)),
          cause(run),
        ),
        h("div", "stack", card("Route", null, diagram("The route", page.route)), about(run)),
      ),
    ];
  });
}
