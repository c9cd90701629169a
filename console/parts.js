// What several pages show alike.

import { reason } from "./api.js";
import { h, part, show } from "./dom.js";

/** @type {Record<string, Tone>} */
const TONES = {
  succeeded: "good", ok: "good", done: "good", running: "busy", waiting: "warn", "rolled-back": "warn", undone: "warn",
  cancelled: "plain", skipped: "plain", withheld: "plain",
};

/** @type {(word: string) => Tone} */
export const toneOf = (word) => TONES[word] ?? "bad";
/** @type {(word: string, tone?: Tone) => HTMLElement} */
export const badge = (word, tone = toneOf(word)) => h("span", `badge ${tone}`, word.replace("-", " "));
/** @type {(number: number, noun: string) => string} */
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
/** @type {(text: string, most: number) => string} */
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
/** @type {(names: string[]) => string} */
export const some = (names) => names.slice(0, 4).join(", ") + (names.length > 4 ? ` and ${names.length - 4} more` : "");
/** @type {(value: unknown) => HTMLElement} */
export const json = (value) => h("pre", { tabindex: 0 }, clip(JSON.stringify(value, null, 2), 100_000));
/** A message, whose `names` are set as code. @type {(text: string) => Content} */
export const prose = (text) => text.split("`").map((piece, index) => (index % 2 ? h("code", "", piece) : piece));
/** @type {(tone: Tone, ...content: Content[]) => HTMLElement} */
export const banner = (tone, ...content) => h("div", `banner ${tone}`, content);
/** @type {(title: string, advice: string) => HTMLElement} */
export const empty = (title, advice) => h("p", "empty", h("strong", "", title), prose(advice));
/** @type {(title: Content, aside: Content, ...content: Content[]) => HTMLElement} */
export const card = (title, aside, ...content) => h("section", "card", h("header", "row apart", h("h2", "", title), aside), content);
/** @type {(hosts: string[]) => Content} */
export const unanswered = (hosts) => hosts.length > 0 && banner("warn", `No answer from ${some(hosts)}, so something may be missing here.`);
/** @type {(pairs: [string, Content][]) => HTMLElement} */
export const facts = (pairs) => h("dl", "facts", pairs.map(([name, value]) => value && [h("dt", "", name), h("dd", "", value)]));
/** @type {(heads: string[], rows: Content[][]) => HTMLElement} */
export const table = (heads, rows) =>
  h("table", "", h("thead", "", h("tr", "", heads.map((it) => h("th", "", it)))), h("tbody", "", rows.map((row) => h("tr", "", row.map((it) => h("td", "", it))))));
/** @type {(title: Content, aside: Content, note: Content) => HTMLElement} */
export const item = (title, aside, note) => h("li", "", h("p", "", title), h("span", "", aside), note && h("div", "wide dim", note));
/** @type {(run: Run) => HTMLElement} */
export const runLink = (run) => h("a", { href: `#/runs/${run.id}` }, h("strong", "", run.name), run.dry_run && " (dry run)");
/** @type {(name: string) => HTMLElement} */
export const gaugeLink = (name) => h("a", { href: `#/gauges/${name}` }, name);

/** @type {(milliseconds: number) => string} */
export function span(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

/** @type {(time: string) => HTMLElement} */
export function when(time) {
  const past = Date.now() - Date.parse(time);
  const text = Math.abs(past) < 10_000 ? "just now" : past > 0 ? `${span(past)} ago` : `in ${span(-past)}`;
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, text);
}

/** A bar over a share of its track. @type {(from: number, to: number, tone: Tone) => HTMLElement} */
export function track(from, to, tone) {
  const bar = h("i", tone);
  Object.assign(bar.style, { left: `${Math.min(from, 0.99) * 100}%`, width: `${(to - from) * 100}%` });
  return h("span", "track", to > 0 && bar);
}

/** @type {(run: Run) => Content} */
export function gist(run) {
  const about = run.cause ? `${run.cause.gauge}/${run.cause.rule}, for ${clip(run.cause.key, 60)}` : `launched by ${run.signer}`;
  const note = run.error ?? (run.waiting_for && `waits for ${run.waiting_for}`) ?? (run.step && `at ${run.step} on ${run.custodian}`);
  return prose(note ? `${about} · ${clip(note, 200)}` : about);
}

/** @type {(text: string) => void} */
export function toast(text) {
  const place = part("#toast");
  place.textContent = text;
  setTimeout(() => place.textContent === text && place.replaceChildren(), 5000);
}

/** @type {(label: string, control: HTMLElement, hint?: string) => HTMLElement} */
export const field = (label, control, hint) => h("label", "", label, control, hint && h("small", "dim", hint));
/** @type {(name: string, choices: string[], chosen?: string | null) => HTMLElement} */
export const select = (name, choices, chosen) => h("select", { name }, choices.map((it) => h("option", { value: it, selected: it === chosen }, it || "Choose…")));

/** The controls for a worklet's parameters or an approval's input. @type {(params: Record<string, Param>, hosts: Host[]) => Content} */
export function paramFields(params, hosts) {
  return Object.entries(params).map(([name, it]) => {
    const fits = (/** @type {Host} */ host) => (it.within ?? "*").split(",").every((term) => {
      const [, key, not, value] = /^(.*?)(!?)=(.*)$/.exec(term) ?? [];
      return key ? (host.labels[key] === value) !== Boolean(not) : term === "*" || term === host.name;
    });
    const known = it.type === "host" && hosts.length > 0 ? hosts.filter(fits).map((host) => host.name) : undefined;
    const choices = it.one_of?.map(String) ?? (it.type === "bool" ? ["false", "true"] : known);
    const [value, isNumber] = [it.default === undefined ? null : String(it.default), it.type === "int" || it.type === "float"];
    const bounds = isNumber ? { type: "number", min: it.min, max: it.max, step: it.type === "int" ? 1 : "any" } : {};
    const control = choices ? select(name, value === null ? ["", ...choices] : choices, value) : h("input", { name, value, ...bounds });
    control.toggleAttribute("required", value === null);
    return field(name, control, [it.description, it.pattern && `Matches ${it.pattern}`].filter(Boolean).join(" · "));
  });
}

/**
 * A form that shows why it was refused, and cannot be sent twice at once. `send` is told the value of the button.
 * @type {(content: Content, buttons: HTMLElement[], send: (values: Record<string, string>, button: string) => Promise<void>) => HTMLFormElement}
 */
export function form(content, buttons, send) {
  const [problem, actions] = [h("div", { role: "alert", hidden: true }), h("div", "row", buttons)];
  const whole = h("form", "stack", content, problem, actions);
  whole.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (whole.ariaBusy) return;
    const values = Object.fromEntries([...new FormData(whole)].map(([name, value]) => [name, String(value)]));
    [whole.ariaBusy, problem.hidden] = ["true", true];
    await send(values, event.submitter?.getAttribute("value") ?? "").catch((error) => {
      show(problem, banner("bad", prose(reason(error))));
      problem.hidden = false;
    });
    whole.ariaBusy = null;
  });
  return whole;
}

/** `send` gives what to say once it is done. @type {(title: string, content: Content, verb: string, send: (values: Record<string, string>) => Promise<string>) => void} */
export function dialog(title, content, verb, send) {
  const buttons = [h("button", "primary", verb), h("button", { type: "button", onclick: () => box.close() }, "Close")];
  const inner = form([h("h2", "", title), content], buttons, (values) => send(values).then(toast).then(() => box.close()));
  const box = h("dialog", { class: "card", "aria-label": title, onclose: () => box.remove() }, inner);
  document.body.append(box);
  box.showModal();
}

/** A form whose values go into the link, so that it can be shared. @type {(page: string, ...controls: Content[]) => HTMLFormElement} */
export function filters(page, ...controls) {
  const whole = h("form", "row filters", controls, h("button", "", "Apply"));
  whole.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = `#/${page}?${new URLSearchParams([...new FormData(whole)].map(([name, value]) => [name, String(value)]).filter(([, value]) => value))}`;
  });
  return whole;
}
