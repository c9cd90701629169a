// Boxes and arrows: a run's route, and a host's operators.

import { h } from "./dom.js";
import { clip } from "./parts.js";

const WIDTH = 250;
const TITLE = 30;
const LINE = 15;
const GAP = 22;
const LANE = 14;
const LABELS = 140;
const MOST = 200;

/** @typedef {{top: number, bottom: number}} Extent */

/** @type {(from: Extent, to: Extent, label: string) => Content} */
function straightArrow(from, to, label) {
  const x = 24;
  return [
    h("path", { class: "edge", d: `M${x} ${from.bottom}V${to.top - 5}` }),
    h("path", { class: "head", d: `M${x} ${to.top}l-4 -7h8z` }),
    label && h("text", { class: "dim", x: x + 10, y: to.top - 7 }, clip(label, 30), h("title", {}, label)),
  ];
}

/** @type {(from: Extent, to: Extent, edge: Edge, lane: number) => Content} */
function sideArrow(from, to, { label, is_detour }, lane) {
  const x = WIDTH + LANE * (lane + 1.5);
  const start = from.bottom - 10;
  const end = to.top + 10;
  return [
    h("path", { class: is_detour ? "edge detour" : "edge", d: `M${WIDTH} ${start}H${x}V${end}H${WIDTH + 5}` }),
    h("path", { class: "head", d: `M${WIDTH} ${end}l7 -4v8z` }),
    label &&
      h("text", { class: "dim", x: x + 6, y: start + (end > start ? 14 : -6) }, clip(label, 22), h("title", {}, label)),
  ];
}

/** @type {(box: Box, extent: Extent) => View} */
function drawBox({ title, lines, tone }, { top, bottom }) {
  return h(
    "g",
    { class: tone, transform: `translate(0 ${top})`, "data-box": title },
    h("title", {}, [title, ...lines.map((line) => line.text)].join("\n")),
    h("rect", { class: "box", width: WIDTH, height: bottom - top, rx: 8 }),
    h("text", { x: 12, y: 20, "font-weight": 600 }, clip(title, 28)),
    lines.map((line, index) =>
      h("text", { class: `note ${line.tone}`, x: 12, y: 20 + LINE * (index + 1) }, clip(line.text, 40)),
    ),
  );
}

/** One box under another. An arrow to the next goes straight down, and any other round the side. @type {(label: string, all: Box[]) => View} */
export function diagram(label, all) {
  const boxes = all.slice(0, MOST);
  /** @type {Extent[]} */
  const extents = [];
  for (const box of boxes) {
    const top = (extents.at(-1)?.bottom ?? -GAP) + GAP;
    extents.push({ top, bottom: top + TITLE + LINE * box.lines.length });
  }
  const edges = boxes.flatMap((box, from) =>
    box.edges.filter(({ to }) => to < boxes.length).map((edge) => ({ from, ...edge })),
  );
  edges.sort((a, b) => Math.min(a.from, a.to) - Math.min(b.from, b.to));
  const isStraight = (/** @type {Edge & {from: number}} */ edge) => edge.to === edge.from + 1 && !edge.is_detour;

  /** The last box that each lane is taken to. @type {number[]} */
  const lanes = [];
  const arrows = edges.map((edge) => {
    if (isStraight(edge)) return straightArrow(extents[edge.from], extents[edge.to], edge.label);
    const free = lanes.findIndex((until) => until < Math.min(edge.from, edge.to));
    const lane = free < 0 ? lanes.length : free;
    lanes[lane] = Math.max(edge.from, edge.to);
    return sideArrow(extents[edge.from], extents[edge.to], edge, lane);
  });
  const hasLabels = edges.some((edge) => edge.label && !isStraight(edge));
  const width = WIDTH + LANE * (lanes.length + 1) + (hasLabels ? LABELS : 0) + 2;
  const height = (extents.at(-1)?.bottom ?? 0) + 2;
  const picture = h(
    "svg",
    { width, height, viewBox: `-1 -1 ${width} ${height}`, role: "img", "aria-label": label },
    arrows,
    boxes.map((box, index) => drawBox(box, extents[index])),
  );
  return h("div", "scroll", picture, all.length > MOST && h("p", "dim", `and ${all.length - MOST} more`));
}
