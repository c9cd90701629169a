// The fields of some events over time, with the thresholds that rules hold them to.

import { h } from "./dom.js";
import { badge, card, clip, span } from "./parts.js";

const WIDTH = 460;
const HEIGHT = 150;
const LEFT = 50;
const TOP = 10;
const BOTTOM = 22;
const PLOTS = 4;
const SERIES = 6;
/** A line is broken where samples are this many times further apart than usual. */
const GAP = 3;

/** In a condition: a path into an event's data, and the number that it is compared with, if it is. */
const READ =
  /event\.data((?:\.\w+|\[\s*(?:'[^']*'|"[^"]*"|\d+)\s*\])*)(?:\)?\s*([<>])=?\s*(-?\d+(?:\.\d+)?(?:e-?\d+)?))?/g;
const KEY = /\.(\w+)|'([^']*)'|"([^"]*)"|(\d+)/g;

/** @typedef {{value: number, isUpper: boolean}} Threshold */
/** @typedef {{time: number, value: number | boolean}} Point */
/** @typedef {{name: string, points: Point[], usualGap: number, isTroubled: boolean}} Series */

/** @type {(data: Json | undefined, path: string[]) => number | boolean | undefined} */
function figureAt(data, path) {
  const value = path.reduce((within, key) => /** @type {Fields | undefined} */ (within)?.[key], data);
  return typeof value === "number" || typeof value === "boolean" ? value : undefined;
}

/** The paths of the numbers and truths in some data. @type {(data: Json | undefined) => string[][]} */
function pathsIn(data) {
  if (typeof data === "number" || typeof data === "boolean") return [[]];
  if (!data || typeof data !== "object" || Array.isArray(data)) return [];
  return Object.entries(data).flatMap(([key, value]) => pathsIn(value).map((path) => [key, ...path]));
}

/** A path as a condition would write it. @type {(path: string[]) => string} */
const nameOf = (path) =>
  path
    .map((key) => (/^[a-z_]\w*$/i.test(key) ? `.${key}` : `['${key}']`))
    .join("")
    .replace(/^\./, "");

/** @type {(conditions: string[]) => {path: string[], threshold: Threshold | null}[]} */
const reads = (conditions) =>
  conditions
    .flatMap((condition) => [...condition.matchAll(READ)])
    .map(([, path, sign, number]) => ({
      path: [...path.matchAll(KEY)].map((match) => match.slice(1).join("")),
      threshold: sign ? { value: Number(number), isUpper: sign === ">" } : null,
    }));

/** The host of an event, and what on that host it is about. @type {(event: CloudEvent) => string} */
export function seriesName({ host, data }) {
  const about = /** @type {Fields | null} */ (data);
  const labels = about?.labels ? [about.name, ...Object.values(about.labels)].filter(Boolean).join(" ") : "";
  const key = about?.key ?? labels;
  return key && key !== host ? `${host} ${key}` : host;
}

/** The series in trouble come first, and then those that are nearest to it. @type {(samples: Samples, path: string[], thresholds: Threshold[], troubled: Set<string>) => Series[]} */
function seriesOf(samples, path, thresholds, troubled) {
  const all = [...samples].flatMap(([name, events]) => {
    const points = events.flatMap(({ time, data }) => {
      const value = figureAt(data, path);
      return value === undefined ? [] : [{ time: Date.parse(time), value }];
    });
    if (points.length === 0) return [];
    const gaps = points.slice(1).map((point, index) => point.time - points[index].time);
    const usualGap = gaps.sort((a, b) => a - b)[Math.floor(gaps.length / 2)] ?? Infinity;
    const latest = Number(points[points.length - 1].value);
    const isTroubled = thresholds.some(({ value, isUpper }) => (isUpper ? latest >= value : latest <= value));
    const nearness = thresholds[0]?.isUpper === false ? -latest : latest;
    return [
      {
        name,
        points,
        usualGap,
        isTroubled,
        nearness,
        rank: 2 * Number(isTroubled) + Number(troubled.has(events[0].host)),
      },
    ];
  });
  all.sort((a, b) => b.rank - a.rank || b.nearness - a.nearness);
  // Those that are drawn keep their order and their colours as their values change.
  const drawn = all.slice(0, SERIES).sort((a, b) => b.rank - a.rank || a.name.localeCompare(b.name));
  return [...drawn, ...all.slice(SERIES)];
}

/** @type {(value: number | boolean) => string} */
const figure = (value) =>
  typeof value === "boolean"
    ? String(value)
    : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }).replace("B", "G");

/** @type {(series: Series, index: number, now: number) => View} */
function legendEntry({ name, points, usualGap, isTroubled }, index, now) {
  const latest = points[points.length - 1];
  const age = now - latest.time > GAP * usualGap ? `, ${span(now - latest.time)} ago` : "";
  return h(
    "span",
    `badge c${index}`,
    `${clip(name, 32)}: `,
    h("span", isTroubled ? "toned bad" : "", figure(latest.value)),
    age,
  );
}

/** @type {(name: string, all: Series[], thresholds: Threshold[], now: number) => Content} */
function plot(name, all, thresholds, now) {
  const shown = all.slice(0, SERIES);
  const points = shown.flatMap((series) => series.points);
  const isTruth = points.every((point) => typeof point.value === "boolean");
  const values = [...points, ...thresholds].map(({ value }) => Number(value));
  const start = Math.min(...points.map((point) => point.time));
  const end = Math.max(now, ...points.map((point) => point.time));
  const low = Math.min(0, ...values);
  const high = !isTruth && Math.max(...values) > low ? Math.max(...values) : low + 1;
  const x = (/** @type {number} */ time) =>
    (LEFT + ((time - start) / Math.max(1, end - start)) * (WIDTH - LEFT - 4)).toFixed(1);
  const y = (/** @type {number} */ value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const level = (/** @type {number} */ value, /** @type {string} */ style) =>
    h("line", { class: style, x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) });
  const line = (/** @type {Series} */ { points, usualGap }) =>
    points.map(({ time, value }, index) => {
      const height = y(Number(value)).toFixed(1);
      if (index === 0 || time - points[index - 1].time > GAP * usualGap) return `M${x(time)} ${height}h0`;
      return isTruth ? `H${x(time)}V${height}` : `L${x(time)} ${height}`;
    });

  const grid = (isTruth ? [false, true] : [low, (low + high) / 2, high]).map((value) => [
    level(Number(value), "grid"),
    h("text", { class: "dim", x: LEFT - 6, y: y(Number(value)) + 4, "text-anchor": "end" }, figure(value)),
  ]);
  const picture = h(
    "svg",
    { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name} over time` },
    grid,
    h("text", { class: "dim", x: LEFT, y: HEIGHT - 4 }, new Date(start).toLocaleTimeString()),
    h("text", { class: "dim", x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, new Date(end).toLocaleTimeString()),
    thresholds.map(({ value }) => [
      level(value, "threshold"),
      h("text", { class: "bad", x: LEFT + 4, y: y(value) + 13 }, `threshold ${value}`),
    ]),
    shown.map((series, index) =>
      h("path", { class: `series c${index}`, "data-series": series.name, d: line(series).join("") }),
    ),
  );
  const others = all.length > SERIES && badge({ text: `${all.length - SERIES} more: choose a host`, tone: "plain" });
  return [picture, h("div", "row", ...shown.map((series, index) => legendEntry(series, index, now)), others)];
}

/**
 * A card for each field that is worth a plot: those that the conditions read, and then those that vary.
 * @type {(part: string, samples: Samples, about: {conditions: string[], troubled: Set<string>, now: number}) => View[]}
 */
export function plots(part, samples, { conditions, troubled, now }) {
  const read = reads(conditions);
  const latest = [...samples.values()].slice(0, 20).flatMap((events) => pathsIn(events.at(-1)?.data));
  const paths = new Map([...read.map(({ path }) => path), ...latest].map((path) => [nameOf(path), path]));
  /** @type {View[]} */
  const cards = [];
  for (const [name, path] of paths) {
    if (cards.length === PLOTS) break;
    const its = read.filter((other) => nameOf(other.path) === name);
    const thresholds = its.flatMap(({ threshold }) => threshold ?? []);
    const series = seriesOf(samples, path, thresholds, troubled);
    const varies = new Set(series.flatMap(({ points }) => points.map(({ value }) => value))).size > 1;
    if (series.length > 0 && (its.length > 0 || varies || cards.length === 0)) {
      cards.push(card([part, h("span", "dim", ` ${name}`)], null, plot(name, series, thresholds, now)));
    }
  }
  return cards;
}
