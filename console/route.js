// Boxes and arrows: a run's route, and a host's operators.

import { h, svg } from "./dom.js";
import { clip } from "./parts.js";

const [WIDTH, HEIGHT, ROW, LANE] = [230, 44, 66, 14];
const MOST = 200;

/** One box under another. An arrow to the next goes straight down, and any other round the side. @type {(label: string, all: Box[]) => HTMLElement} */
export function diagram(label, all) {
  const boxes = all.slice(0, MOST);
  /** The last row that each lane is taken to. @type {number[]} */
  const lanes = [];
  const arrows = boxes.flatMap((box, from) => box.edges.filter(({ to }) => to < boxes.length).map((edge) => ({ from, ...edge })));
  const drawn = arrows.sort((a, b) => Math.min(a.from, a.to) - Math.min(b.from, b.to)).map(({ from, to, label: text, is_detour }) => {
    const [style, title] = [`edge${is_detour ? " detour" : ""}`, text && svg("title", {}, text)];
    if (to === from + 1 && !is_detour) {
      const [x, y] = [24, to * ROW];
      const words = text && svg("text", { class: "dim", x: x + 10, y: y - 7 }, clip(text, 30), title);
      return [svg("path", { class: style, d: `M${x} ${from * ROW + HEIGHT}V${y - 5}` }), svg("path", { class: "head", d: `M${x} ${y}l-4 -7h8z` }), words];
    }
    const free = lanes.findIndex((until) => until < Math.min(from, to));
    const lane = free < 0 ? lanes.length : free;
    lanes[lane] = Math.max(from, to);
    const [x, start, end] = [WIDTH + LANE * (lane + 1.5), from * ROW + HEIGHT * 0.7, to * ROW + HEIGHT * 0.3];
    const words = text && svg("text", { class: "dim", x: x + 6, y: start + (to > from ? 14 : -6) }, clip(text, 22), svg("title", {}, text));
    return [svg("path", { class: style, d: `M${WIDTH} ${start}H${x}V${end}H${WIDTH + 5}` }, title), svg("path", { class: "head", d: `M${WIDTH} ${end}l7 -4v8z` }), words];
  });
  const box = (/** @type {Box} */ { title, note, tone }, /** @type {number} */ index) =>
    svg("g", { class: tone, transform: `translate(0 ${index * ROW})` },
      svg("title", {}, `${title}\n${note}`),
      svg("rect", { class: "box", width: WIDTH, height: HEIGHT, rx: 8 }),
      svg("text", { x: 12, y: note ? 19 : 27, "font-weight": 600 }, clip(title, 26)),
      svg("text", { class: "dim", x: 12, y: 35 }, clip(note, 36)));
  const hasWords = arrows.some((it) => it.label && (it.is_detour || it.to !== it.from + 1));
  const [width, height] = [WIDTH + LANE * (lanes.length + 1) + (hasWords ? 140 : 0) + 2, boxes.length * ROW - (ROW - HEIGHT) + 2];
  const picture = svg("svg", { width, height, viewBox: `-1 -1 ${width} ${height}`, role: "img", "aria-label": label }, drawn, boxes.map(box));
  return h("div", "scroll", picture, all.length > MOST && h("p", "dim", `and ${all.length - MOST} more`));
}
