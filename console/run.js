// One run: why it was launched, where it has been, what it did there, and what a person can do about it.

import { ask, keepFresh } from "./api.js";
import { h, show } from "./dom.js";
import { badge, banner, card, count, dialog, empty, facts, field, form, gaugeLink, item, json, paramFields, prose, select, some, span, toast, toneOf, track, when } from "./parts.js";
import { diagram } from "./route.js";

const HOPS_SHOWN = 300;

/** @type {(page: RunPage) => Box[]} */
function boxes({ route, report }) {
  const box = (/** @type {Stop} */ stop) => {
    const hops = report.trail.filter((hop) => hop.step === stop.id && !(hop.errand && hop.outcome === "ok"));
    const state = report.step === stop.id ? report.status : (hops.find((hop) => toneOf(hop.outcome) === "bad") ?? hops.at(-1))?.outcome;
    const hosts = some([...new Set(hops.flatMap((hop) => hop.host ?? []))]);
    const note = [state ?? (stop.spare ? "spare" : stop.approval && "needs approval"), `on ${hosts || stop.on.replace(/^here$/, "the same host")}`].filter(Boolean).join(" · ");
    return { title: stop.id, note, tone: state ? toneOf(state) : "plain", edges: stop.edges };
  };
  return [...route.map(box), { title: report.ended ? `Ended: ${report.status}` : "End", note: "", tone: report.ended ? toneOf(report.status) : "plain", edges: [] }];
}

/** @type {(title: string, content: Content) => Content} */
const section = (title, content) => content && [h("h3", "", title), content];

/** @type {(page: RunPage, hop: Hop, index: number) => HTMLElement} */
function hopItem({ report, receipts }, hop, index) {
  const [start, end] = [Date.parse(report.launched), Date.parse(report.ended ?? report.trail.at(-1)?.ended ?? "")];
  const share = (/** @type {string} */ time) => Math.min(1, Math.max(0.001, (Date.parse(time) - start) / Math.max(1, end - start)));
  const call = (/** @type {Call} */ it) =>
    h("div", "row", h("code", "", it.capability), it.effect === "change" && badge("change", "busy"), badge(it.result), it.count > 1 && `${it.count} times`);
  const changes = Object.entries(hop.state_changes ?? {}).map(([key, value]) => (value === null ? `${key} was removed` : `${key} = ${value}`));
  const name = `${hop.undo ? "undo " : ""}${hop.step}${hop.errand ? ` (${hop.errand})` : ""}`;
  const took = span(Date.parse(hop.ended) - Date.parse(hop.started)) + (hop.attempts > 1 ? `, ${hop.attempts} attempts` : "");
  return h("li", "", h("details", { class: "hop wide", id: `hop-${index}`, open: Boolean(hop.error) },
    h("summary", "",
      h("span", "row apart", h("span", "", h("strong", "", name), hop.host && ` on ${hop.host}`), h("span", "row", h("span", "dim", took), badge(hop.outcome))),
      track(share(hop.started), share(hop.ended), toneOf(hop.outcome))),
    section("Error", hop.error && h("pre", "", hop.error)),
    section("Adapter calls", hop.calls && h("div", "stack tight", hop.calls.map(call))),
    section("Output", hop.output !== null && json(hop.output)),
    section("State changes", changes.length > 0 && h("pre", "", changes.join("\n"))),
    section("Logs", hop.logs && h("pre", { tabindex: 0 }, hop.logs.join("\n"))),
    section("Notes", hop.notes?.map((note) => h("p", "", prose(note)))),
    section("Children", hop.children?.map((id) => h("p", "", h("a", { href: `#/runs/${id}` }, h("code", "", id))))),
    section("Receipt", h("p", "dim", `Signed by ${receipts[index].by}, and verified here: `, h("code", "", receipts[index].digest.slice(0, 16))))));
}

/** @type {(page: RunPage) => Content} */
function timeline(page) {
  const { trail, step, custodian, status, waiting_for } = page.report;
  const now = step && item([h("strong", "", step), waiting_for ? ` · ${custodian} has the run` : ` on ${custodian}`], badge(status), waiting_for && prose(`It waits for ${waiting_for}`));
  const hops = trail.map((hop, index) => index >= trail.length - HOPS_SHOWN && hopItem(page, hop, index));
  const earlier = trail.length > HOPS_SHOWN && item(`${trail.length - HOPS_SHOWN} earlier ones are in the report.`, null, null);
  return trail.length > 0 || now ? h("ol", "list", earlier, hops, now) : empty("No step was run", "");
}

/** @type {(run: Run) => Content} */
function cause({ cause: it }) {
  const cited = (/** @type {CloudEvent} */ event) => h("p", "", h("code", "", event.type), ` on ${event.host}, `, when(event.time));
  return it && card("What caused it", null,
    h("div", "stack tight", h("p", "", "Rule ", h("strong", "", it.rule), " of ", gaugeLink(it.gauge), ` fired for ${it.key}.`), it.events.filter((event) => event.id !== it.event.id).map(cited), cited(it.event), json(it.event.data)));
}

/** @type {(page: RunPage, me: Me) => HTMLElement | null} */
function decision({ approval, report: { id, step, waiting_for } }, me) {
  if (!approval) return null;
  const [path, may] = [`api/runs/${id}/decision`, me.powers.includes("approve") && me.roles.includes(approval.role)];
  const deny = () => dialog(`Deny ${step}`, field("Reason", h("input", { name: "reason" })), "Deny", ({ reason }) => ask(path, { step, approve: false, reason: reason || null }).then(() => "Denied."));
  const buttons = [h("button", "primary", approval.input ? "Answer" : "Approve"), h("button", { type: "button", class: "danger", onclick: deny }, "Deny")];
  const question = h("p", "", h("strong", "", `Step ${step} waits for `), prose(waiting_for ?? "approval"));
  const controls = form(paramFields(approval.input ?? {}, []), buttons, (input) => ask(path, { step, approve: true, input }).then(() => toast("Approved.")));
  return h("div", "banner warn stack", question, may ? controls : h("p", "dim", "You lack that role."));
}

/** @type {(page: RunPage) => void} */
function reroute({ route, report }) {
  const ids = (/** @type {boolean} */ spare) => route.filter((stop) => stop.spare === spare).map((stop) => stop.id);
  const fields = [
    field("Edit", select("verb", ["redirect", "remove", ...(ids(true).length > 0 ? ["insert", "replace"] : [])])),
    field("Step", select("step", ids(false), report.step), "A spare step is inserted before this one"),
    ids(true).length > 0 && field("Spare step", select("spare", ids(true)), "To insert, or to put in its place"),
    field("Hosts", h("input", { name: "on", placeholder: "web-1, web-2" }), "Where it is to run"),
  ];
  dialog(`Reroute ${report.name}`, fields, "Reroute", async ({ verb, step, spare, on }) => {
    const edit = { redirect: { redirect: step }, remove: { remove: step }, insert: { insert: spare, before: step }, replace: { replace: step, with: spare } }[verb];
    /** @type {{outcome: string, error: string | null}} */
    const { outcome, error } = await ask(`api/runs/${report.id}/edit`, { ...edit, on: on.split(/[\s,]+/).filter(Boolean) });
    if (outcome === "refused") throw new Error(error ?? outcome);
    return outcome === "made" ? "Rerouted." : "The run is busy, and judges the edit when it next stops.";
  });
}

/** @type {(page: RunPage, me: Me) => Content} */
function actions(page, me) {
  const { id, name, ended } = page.report;
  const cancel = () => dialog(`Cancel ${name}?`, h("p", "", "It stops, and undoes what it has changed."), "Cancel the run", async () => {
    /** @type {{unreachable: string[]}} */
    const { unreachable } = await ask(`api/runs/${id}/cancellation`, {});
    return unreachable.length > 0 ? `Cancelled, but ${some(unreachable)} could not be told.` : "Cancelled.";
  });
  const save = async () => {
    const href = URL.createObjectURL(new Blob([JSON.stringify(await ask(`api/v1/runs/${id}`), null, 2)]));
    h("a", { href, download: `${id}.json` }).click();
    URL.revokeObjectURL(href);
  };
  const may = !ended && me.powers.includes("run");
  return [
    may && page.reroute.by && h("button", { onclick: () => reroute(page) }, "Reroute"),
    may && h("button", { class: "danger", onclick: cancel }, "Cancel"),
    h("button", { onclick: save, title: "`wvm verify` checks it offline" }, "Save report"),
  ];
}

/** @param {Visit} visit */
export async function runPage({ main, id, signal, me }) {
  const [head, body, over] = [h("div", "stack"), h("div", "columns uneven"), new AbortController()];
  await keepFresh(AbortSignal.any([signal, over.signal]), 500, async () => {
    /** @type {RunPage} */
    const page = await ask(`api/runs/${id}`);
    const run = page.report;
    const left = run.remains_changed.map((it) => h("p", "", `${it.host}: `, h("code", "", it.changes.join(", ")), ` by ${it.step}, since `, prose(it.why)));
    const filled = (/** @type {Fields} */ fields) => Object.keys(fields).length > 0 && json(fields);
    show(head,
      h("div", "row apart", h("div", "row", h("h1", "", run.name), badge(run.status), run.dry_run && badge("dry run", "plain")), h("div", "row", actions(page, me))),
      decision(page, me),
      run.error && banner(toneOf(run.status), prose(run.error)),
      run.status === "in-doubt" && banner("bad", prose(`Whether ${run.step} was done is not known. Look at its host, and then run \`wvm resolve ${id} --retry\` or \`--fail\`.`)),
      left.length > 0 && !run.dry_run && banner("bad", h("strong", "", "This remains changed"), left));
    show(body,
      h("div", "stack", card("Timeline", h("span", "dim", count(run.trail.length, "hop")), timeline(page)), cause(run)),
      h("div", "stack",
        card("Route", null, diagram("The route", boxes(page))),
        card("About", null,
          facts([
            ["Run", h("code", "", id)], ["Launched", [when(run.launched), ` from ${run.origin}`]], ["Signed by", run.signer],
            run.ended ? ["Took", span(Date.parse(run.ended) - Date.parse(run.launched))] : ["Expires", when(run.expires)],
            ["Parent", run.parent && h("a", { href: `#/runs/${run.parent}` }, h("code", "", run.parent))],
            ["Not run", run.not_run.map((it) => it.step + (it.hosts.length > 0 ? ` on ${some(it.hosts)}` : "")).join("; ")],
          ]),
          section("Parameters", filled(run.params)), section("State", filled(run.state)))));
    show(main, head, body);
    if (run.ended) over.abort();
  });
}
