// What several pages show alike.

import { isMistake, reason } from "./api.js";
import { h } from "./dom.js";

const NAMED = 4;
/** In a message: code between backticks, a time, or the id of a run. */
const MARKED = /(`[^`\n]+`|\d{4}-\d\d-\d\dT[\d:.]+Z|\b[0-9a-f]{20}\b)/;

/** @type {(badge: Badge) => View} */
export const badge = ({ text, tone }) => h("span", `badge ${tone}`, text);

/** @type {(number: number, noun: string) => string} */
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** @type {(text: string, most: number) => string} */
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** @type {(names: string[]) => string} */
export const some = (names) =>
  names.slice(0, NAMED).join(", ") + (names.length > NAMED ? ` and ${names.length - NAMED} more` : "");

/** @type {(value: unknown) => View} */
export const json = (value) => h("pre", { tabindex: 0 }, clip(JSON.stringify(value, null, 2), 100_000));

/** @type {(milliseconds: number) => string} */
export function span(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

/** @type {(from: string, to: string) => string} */
export const between = (from, to) => span(Date.parse(to) - Date.parse(from));

/** How long ago a time was, or how soon it comes. @type {(time: string) => View} */
export function when(time) {
  const past = Date.now() - Date.parse(time);
  const text = Math.abs(past) < 10_000 ? "just now" : past > 0 ? `${span(past)} ago` : `in ${span(-past)}`;
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, text);
}

/** A time on the reader's clock, with its date unless that is today. @type {(time: string | number) => View} */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return h("time", { title: date.toJSON() }, isToday ? date.toLocaleTimeString() : date.toLocaleString());
}

/** A message from the fleet, with its code set as code, its times as the reader's, and its runs as links. @type {(text: string) => Content} */
export function prose(text) {
  return text.split(MARKED).map((piece, index) => {
    // A message that was cut short may have a backtick that closes nothing.
    if (index % 2 === 0) return piece.replaceAll("`", "");
    if (piece.startsWith("`")) return h("code", "", piece.slice(1, -1));
    return piece.endsWith("Z") ? clock(piece) : h("a", { href: `#/runs/${piece}` }, h("code", "", piece));
  });
}

/** @type {(tone: Tone, ...content: Content[]) => View} */
export const banner = (tone, ...content) => h("div", `banner ${tone}`, content);

/** @type {(title: string, advice: string) => View} */
export const empty = (title, advice) => h("p", "empty", h("strong", "", title), prose(advice));

/** @type {(title: Content, aside: Content, ...content: Content[]) => View} */
export const card = (title, aside, ...content) =>
  h("section", "card", h("header", "row apart", h("h2", "", title), aside), content);

/** @type {(title: string, content: Content) => Content} */
export const section = (title, content) => content && [h("h3", "", title), content];

/** @type {(hosts: string[]) => Content} */
export const unanswered = (hosts) =>
  hosts.length > 0 && banner("warn", `No answer from ${some(hosts)}, so something may be missing here.`);

/** @type {(pairs: [string, Content][]) => View} */
export const facts = (pairs) =>
  h(
    "dl",
    "facts",
    pairs.map(([name, value]) => value && [h("dt", "", name), h("dd", "", value)]),
  );

/** A row keeps its focus and what is open in it for as long as its key is there. @type {(key: string, cells: Content[]) => View} */
export const row = (key, cells) => h("tr", { key }, ...cells.map((cell) => h("td", "", cell)));

/** @type {(heads: string[], rows: View[]) => View} */
export const table = (heads, rows) =>
  h("table", "", h("thead", "", h("tr", "", ...heads.map((head) => h("th", "", head)))), h("tbody", "", rows));

/** @type {(key: string, title: Content, aside?: Content, note?: Content) => View} */
export const item = (key, title, aside, note) =>
  h("li", { key }, h("p", "", title), h("span", "row", aside), note && h("div", "wide dim", note));

/** Some of `total` items. @type {(items: View[], total: number, href?: string) => View} */
export function list(items, total, href) {
  const text = `and ${total - items.length} more`;
  return h("ul", "list", items, total > items.length && item("more", href ? h("a", { href }, text) : text));
}

/** @type {(name: string) => View} */
export const gaugeLink = (name) => h("a", { href: `#/gauges/${name}` }, name);

/** A bar over a share of its track. @type {(from: number, to: number, tone: Tone) => View} */
export function track(from, to, tone) {
  const style = { left: `${Math.min(from, 0.99) * 100}%`, width: `${(Math.min(to, 1) - from) * 100}%` };
  return h("span", "track", to > 0 && h("i", { class: tone, style }));
}

/**
 * Draws what has been loaded, and says so if that is out of date or has not come.
 * @type {<T>(polled: Polled<T>, draw: (data: T) => Content) => Content}
 */
export function loaded({ data, error, at }, draw) {
  if (data !== undefined) {
    const asOf = Boolean(error) && banner("bad", "This is as of ", clock(at ?? 0), ". ", prose(reason(error)));
    return [asOf, draw(data)];
  }
  if (!error) return h("p", "empty", "Loading…");
  const title = isMistake(error) ? "This cannot be shown" : "The fleet cannot be reached. Trying again…";
  return banner("bad", h("strong", "", `${title}\n`), prose(reason(error)));
}
