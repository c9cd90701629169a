// What a person can do about a run. A dialog acts on the run as it stood when the dialog was opened.

import { useState } from "preact/hooks";
import { askForText, reason } from "./api.js";
import { h, mount } from "./dom.js";
import { changed, controls, field, Form, input, launch, order, select } from "./forms.js";
import { prose } from "./parts.js";

/** @type {(page: RunView, visit: Visit) => Content} */
export function question({ question, report: { id, step, waiting_for } }, visit) {
  if (!question) return null;
  const { point, on, fields, refusal } = question;
  const decide = (/** @type {object} */ decision) => order(visit, `api/runs/${id}/decision`, { point, ...decision });
  const deny = () =>
    visit.open({
      title: `Deny ${step}`,
      content: field("Reason", input("reason")),
      verb: "Deny",
      send: ({ reason }) => decide({ approve: false, reason: reason || null }),
    });
  const form = mount(Form, {
    key: point,
    content: controls(fields),
    buttons: [
      h("button", "primary", fields.length > 0 ? "Answer" : "Approve"),
      h("button", { type: "button", class: "danger", onClick: deny }, "Deny"),
    ],
    send: (values) => decide({ approve: true, input: changed(fields, values) }),
  });
  return h(
    "div",
    "banner warn stack",
    h(
      "p",
      "",
      h("strong", "", `Step ${step} waits for `),
      prose(waiting_for ?? "approval"),
      on && `\nIt will run on ${on}.`,
    ),
    refusal ? h("p", "dim", "You cannot decide it: ", prose(refusal)) : form,
  );
}

/** @type {(page: RunView, visit: Visit) => Content} */
export function doubt({ report: { id, status, step, waiting_for } }, visit) {
  if (status !== "in-doubt") return null;
  const resolve = (/** @type {boolean} */ retry) => () =>
    visit.open({
      title: retry ? `Set out for ${step} again?` : `Count ${step} as failed?`,
      content: h(
        "p",
        "",
        retry
          ? "Another host takes the run over and goes on. If the step was done after all, it is done twice."
          : "Another host takes the run over and follows the step's rule for failures. Once the run has ended, you can rerun it.",
      ),
      verb: "Resolve",
      send: () => order(visit, `api/runs/${id}/resolution`, { retry }),
    });
  const buttons = [
    h("button", { onClick: resolve(false) }, "Count it as failed"),
    h("button", { onClick: resolve(true) }, "Try it again"),
  ];
  return h(
    "div",
    "banner bad stack",
    h(
      "p",
      "",
      h("strong", "", `This run is in doubt. Whether ${step} was done is not known. `),
      waiting_for && prose(`It waits for ${waiting_for}.`),
    ),
    visit.me.powers.includes("run") && h("div", "row", buttons),
  );
}

/** The fields of one edit, which depend on its kind. @param {{open: Reroute}} props */
function EditFields({ open }) {
  /** @type {Record<string, string[]>} */
  const steps = {
    redirect: open.redirect,
    remove: open.remove,
    insert: open.spares.length > 0 ? [...open.ahead, "end"] : [],
    replace: open.spares.length > 0 ? open.remove : [],
  };
  const verbs = Object.keys(steps).filter((verb) => steps[verb].length > 0);
  const [verb, setVerb] = useState(verbs[0]);
  const onChange = (/** @type {Event} */ event) => setVerb(/** @type {HTMLSelectElement} */ (event.target).value);
  const hosts = h("input", { name: "on", list: "targets", required: verb === "redirect", autocomplete: "off" });
  return [
    h("div", { onChange }, field("Edit", select("verb", verbs))),
    field(verb === "insert" ? "Before" : "Step", select("step", steps[verb])),
    ["insert", "replace"].includes(verb) && field("Spare step", select("spare", open.spares)),
    verb !== "remove" && open.hosts && field("Hosts", hosts, `Of \`${open.hosts}\`, with commas between them`),
    h("datalist", { id: "targets" }, ...open.targets.map((value) => h("option", { value }))),
  ];
}

/** @type {(run: Run, open: Reroute, visit: Visit) => DialogSpec} */
const rerouteDialog = ({ id, name }, open, visit) => ({
  title: `Reroute ${name}`,
  content: mount(EditFields, { open }),
  verb: "Reroute",
  send: ({ verb, step, spare, on = "" }) => {
    const edits = {
      redirect: { redirect: step },
      remove: { remove: step },
      insert: { insert: spare, before: step },
      replace: { replace: step, with: spare },
    };
    const hosts = on.split(/[\s,]+/).filter(Boolean);
    const stranger = hosts.find((host) => !open.targets.includes(host));
    if (stranger) return Promise.reject(new Error(`${stranger} is not a host of \`${open.hosts}\`.`));
    return order(visit, `api/runs/${id}/edit`, { ...edits[/** @type {keyof edits} */ (verb)], on: hosts });
  },
});

/** @type {(run: Run, visit: Visit) => DialogSpec} */
const cancelDialog = ({ id, name }, visit) => ({
  title: `Cancel ${name}?`,
  content: h("p", "", "It stops, and undoes what it has changed."),
  verb: "Cancel the run",
  send: () => order(visit, `api/runs/${id}/cancellation`, {}),
});

/** @type {(page: RunView, visit: Visit) => DialogSpec} */
function rerunDialog({ report: { id, name }, steps }, visit) {
  const nonce = crypto.randomUUID();
  return {
    title: `Rerun ${name}`,
    content: field("From", select("from", steps), "The steps above it are not done again"),
    verb: "Rerun",
    send: ({ from }) => launch(visit, `api/runs/${id}/rerun`, nonce, { from }),
  };
}

/** Launches what a dry run has tried, with its modules and its values. @param {{id: string, visit: Visit}} props */
function LaunchForReal({ id, visit }) {
  const [nonce] = useState(() => crypto.randomUUID());
  const send = () => launch(visit, `api/runs/${id}/rerun`, nonce, { dry_run: false });
  return mount(Form, { content: null, buttons: [h("button", "primary", "Launch for real")], send });
}

/** Saves the bytes that the host sent, so that `wvm verify` finds them as they were signed. @type {(id: string) => Promise<void>} */
async function saveReport(id) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([await askForText(`api/v1/runs/${id}`)]));
  link.download = `${id}.json`;
  link.click();
  URL.revokeObjectURL(link.href);
}

/** @type {(page: RunView, visit: Visit) => Content} */
export function actions(page, visit) {
  const { report: run, reroute } = page;
  const may = visit.me.powers.includes("run");
  const mayRerun = may && Boolean(run.ended) && !run.parent;
  const save = () =>
    saveReport(run.id).catch((error) => visit.tell({ fate: "refused", text: reason(error), warnings: [] }));
  return [
    reroute && h("button", { onClick: () => visit.open(rerouteDialog(run, reroute, visit)) }, "Reroute"),
    may &&
      !run.ended &&
      h("button", { class: "danger", onClick: () => visit.open(cancelDialog(run, visit)) }, "Cancel"),
    mayRerun && run.dry_run && mount(LaunchForReal, { id: run.id, visit }),
    mayRerun && !run.dry_run && h("button", { onClick: () => visit.open(rerunDialog(page, visit)) }, "Rerun"),
    h("button", { onClick: save, title: "wvm verify checks it offline" }, "Save report"),
  ];
}
