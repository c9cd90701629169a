// Forms and dialogs. What a person has typed stays in the browser's own controls, whatever is drawn around them.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ask, reason, refresh, search } from "./api.js";
import { h, mount } from "./dom.js";
import { banner, prose } from "./parts.js";

/** @typedef {Record<string, string>} Values */

/** @type {(label: string, control: View, hint?: string) => View} */
export const field = (label, control, hint) =>
  h("label", { key: label }, label, control, hint && h("small", "dim", prose(hint)));

/** @type {(name: string, value?: string | null, placeholder?: string) => View} */
export const input = (name, value, placeholder) => h("input", { name, defaultValue: value ?? "", placeholder });

/** A choice is a value, or a value and its label. @type {(name: string, choices: (string | [string, string])[], chosen?: string | null) => View} */
export function select(name, choices, chosen) {
  const options = choices.map((choice) => {
    const [value, label] = typeof choice === "string" ? [choice, choice] : choice;
    return h("option", { key: value, value, selected: value === chosen }, label);
  });
  return h("select", { name }, options);
}

/** @type {(field: Field) => View} */
function control({ name, value, choices }) {
  if (choices && value !== null) return select(name, choices.includes(value) ? choices : [value, ...choices], value);
  if (choices) return select(name, [["", "Choose…"], ...choices]);
  // An `input` would drop the ends of the lines.
  if (value?.includes("\n")) return h("textarea", { name, defaultValue: value, rows: 3 });
  return h("input", { name, defaultValue: value ?? "", required: value === null });
}

/** The controls for a worklet's parameters or an approval's input. @type {(fields: Field[]) => View[]} */
export const controls = (fields) => fields.map((it) => field(it.name, control(it), it.hint));

/** The values that differ from those offered. The others keep their own types and line ends. @type {(fields: Field[], values: Values) => Values} */
export function changed(fields, values) {
  const isChanged = (/** @type {Field} */ it) => values[it.name] !== it.value?.replaceAll(/\r\n?/g, "\n");
  return Object.fromEntries(fields.filter(isChanged).map(({ name }) => [name, values[name]]));
}

/** @type {(event: Event) => Values} */
function valuesOf(event) {
  const data = new FormData(/** @type {HTMLFormElement} */ (event.currentTarget));
  return Object.fromEntries([...data].map(([name, value]) => [name, String(value)]));
}

/**
 * A form that shows why it was refused, and cannot be sent twice at once. `send` is told the value of the button.
 * @param {{content: Content, buttons: View[], send: (values: Values, button: string) => Promise<unknown>}} props
 */
export function Form({ content, buttons, send }) {
  const [problem, setProblem] = useState("");
  const [isBusy, setBusy] = useState(false);
  const onSubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (isBusy) return;
    setBusy(true);
    setProblem("");
    await send(valuesOf(event), event.submitter?.getAttribute("value") ?? "").catch((error) =>
      setProblem(reason(error)),
    );
    setBusy(false);
  };
  return h(
    "form",
    { class: "stack", "aria-busy": isBusy, onSubmit },
    content,
    problem && h("div", { role: "alert" }, banner("bad", prose(problem))),
    h("div", "row", buttons, isBusy && h("span", "dim", "Waiting for the fleet…")),
  );
}

/** Gives an order, and tells what came of it. A refusal is thrown, for its form to show. @type {(visit: Visit, path: string, body: object) => Promise<void>} */
export async function order(visit, path, body) {
  /** @type {OrderResult} */
  const result = await ask(path, body);
  refresh();
  if (result.fate === "refused") throw new Error(result.text);
  visit.tell(result);
}

/** Launches a run, and goes to its page. The same `nonce` and body launch it only once. @type {(visit: Visit, path: string, nonce: string, body: object) => Promise<void>} */
export async function launch(visit, path, nonce, body) {
  /** @type {{id: string, warning: string | null}} */
  const { id, warning } = await ask(path, { ...body, key: nonce + JSON.stringify(body) });
  if (warning) visit.tell({ fate: "made", text: "", warnings: [warning] });
  location.hash = `#/runs/${id}`;
}

/** @param {DialogSpec & {close: () => void}} props */
export function Dialog({ title, content, verb, send, close }) {
  const box = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => box.current?.showModal(), []);
  const shut = () => box.current?.close();
  const buttons = [h("button", "primary", verb), h("button", { type: "button", onClick: shut }, "Close")];
  return h(
    "dialog",
    { ref: box, class: "card", "aria-label": title, onClose: close },
    mount(Form, { content: [h("h2", "", title), content], buttons, send: (values) => send(values).then(shut) }),
  );
}

/** A form whose values go into the link, so that it can be shared. @type {(page: string, ...controls: Content[]) => View} */
export function filters(page, ...controls) {
  const onSubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    location.hash = `#/${page}?${search(valuesOf(event))}`;
  };
  return h("form", { class: "row filters", onSubmit }, controls, h("button", "", "Apply"));
}

/** The links to the first page of a list and to the next. @type {(page: string, query: URLSearchParams, next: string | null) => View} */
export function paging(page, query, next) {
  const link = (/** @type {string} */ text, /** @type {string | null} */ before) =>
    h("a", { class: "button", href: `#/${page}?${search({ ...Object.fromEntries(query), before })}` }, text);
  return h("div", "row", query.has("before") && link("Latest", null), next && link("Older", next));
}
