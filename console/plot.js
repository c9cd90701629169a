// One field of some events over time, with the thresholds that rules hold it to.

import { h, svg } from "./dom.js";
import { badge, clip } from "./parts.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [460, 150, 50, 10, 22];
const SERIES = 6;

/** The numbers and truths in some data, by their paths. @type {(data: Json | undefined, path?: string) => [string, number | boolean][]} */
export function figures(data, path = "") {
  if (typeof data === "number" || typeof data === "boolean") return [[path, data]];
  if (!data || typeof data !== "object" || Array.isArray(data)) return [];
  return Object.entries(data).flatMap(([key, value]) => figures(value, `${path}.${key}`));
}

/** The numbers that these conditions compare a field with. @type {(conditions: string[], path: string) => number[]} */
export function thresholds(conditions, path) {
  const comparisons = conditions.flatMap((it) => [...it.matchAll(/event\.data([\w.]*)\)?\s*[<>]=?\s*(-?\d+(?:\.\d+)?(?:e-?\d+)?)/g)]);
  return [...new Set(comparisons.filter((it) => it[1] === path).map((it) => Number(it[2])))];
}

/** @type {(events: CloudEvent[], path: string, limits: number[]) => Content} */
export function plot(events, path, limits) {
  const points = events.flatMap((event) => {
    const [value, about] = [figures(event.data).find(([its]) => its === path)?.[1], /** @type {Fields | null} */ (event.data)];
    const key = about?.key ?? (about?.labels && Object.values(about.labels).join(" "));
    return value === undefined ? [] : [{ name: key && key !== event.host ? `${event.host} ${key}` : event.host, time: Date.parse(event.time), value }];
  });
  const [isTruth, times, values] = [points.every((it) => typeof it.value === "boolean"), points.map((it) => it.time), [...points.map((it) => Number(it.value)), ...limits]];
  const [start, end, low] = [Math.min(...times), Math.max(...times), Math.min(0, ...values)];
  const high = isTruth ? 1 : Math.max(...values) > low ? Math.max(...values) : low + 1;
  const x = (/** @type {number} */ time) => LEFT + ((time - start) / Math.max(1, end - start)) * (WIDTH - LEFT - 4);
  const y = (/** @type {number} */ value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const figure = (/** @type {number} */ value) => (isTruth ? String(Boolean(value)) : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }).replace("B", "G"));
  const level = (/** @type {number} */ value, /** @type {string} */ style) => svg("line", { class: style, x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) });
  const all = [...Map.groupBy(points, (it) => it.name)].sort(([a], [b]) => a.localeCompare(b));
  const line = (/** @type {typeof points} */ series) =>
    series.map((it, index) => `${index === 0 ? "M" : isTruth ? "H" : "L"}${x(it.time).toFixed(1)}${index > 0 && isTruth ? "V" : " "}${y(Number(it.value)).toFixed(1)}`).join("") + "h0";
  const shown = all.slice(0, SERIES);
  return [
    svg("svg", { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${path.slice(1)} over time` },
      (isTruth ? [0, 1] : [low, (low + high) / 2, high]).map((it) => [level(it, "grid"), svg("text", { class: "dim", x: LEFT - 6, y: y(it) + 4, "text-anchor": "end" }, figure(it))]),
      [start, end].map((it, index) => svg("text", { class: "dim", x: index ? WIDTH : LEFT, y: HEIGHT - 4, "text-anchor": index ? "end" : "start" }, new Date(it).toLocaleTimeString())),
      limits.map((it) => [level(it, "threshold"), svg("text", { class: "bad", x: LEFT + 4, y: y(it) + 13 }, `threshold ${it}`)]),
      shown.map(([, series], index) => svg("path", { class: `series c${index}`, d: line(series) }))),
    h("div", "row", shown.map(([name], index) => h("span", `badge c${index}`, clip(name, 32))), all.length > SERIES && badge(`${all.length - SERIES} more: choose a host`, "plain")),
  ];
}
