// The gauges, and one with its incidents, its rules, its plots and its operators.

import { useMemo, useState } from "preact/hooks";
import { ask, reason, search, usePolled } from "./api.js";
import { h, mount } from "./dom.js";
import { field, filters, Form, input, order, select } from "./forms.js";
import { incidentItem } from "./incidents.js";
import {
  badge,
  banner,
  card,
  clip,
  count,
  empty,
  gaugeLink,
  item,
  list,
  loaded,
  prose,
  row,
  table,
  track,
  unanswered,
  when,
} from "./parts.js";
import { plots, seriesName } from "./plot.js";
import { diagram } from "./route.js";

const PARTS = 8;
/** How many samples one request brings, and how many the page keeps of each series. */
const SAMPLES = 600;
const KEPT = 300;
const SERIES_KEPT = 2000;
/** How many hosts in trouble are asked for their own samples, which those of a large fleet would crowd out. */
const TROUBLED = 3;

/** @type {(gauge: GaugeLine) => View} */
const gaugeRow = (gauge) =>
  row(gauge.name, [
    h("strong", "", gaugeLink(gauge.name)),
    h("span", "row", gauge.badges.map(badge)),
    [h("code", "", gauge.on), h("span", "dim", ` · heard from on ${count(gauge.host_count, "host")}`)],
    `fired ${count(gauge.fired, "time")}`,
    h("span", "dim", `by ${gauge.signer}, `, when(gauge.applied)),
  ]);

/** @param {Visit} visit */
export function GaugesPage({ pause }) {
  /** @type {Polled<GaugeList>} */
  const polled = usePolled(
    () => ask("api/gauges"),
    () => pause,
  );
  const none = empty("No gauges yet", "`wvm apply gauge.toml` has the fleet watch something.");
  return [
    h("h1", "", "Gauges"),
    loaded(polled, ({ gauges, unreachable }) => [
      unanswered(unreachable),
      h(
        "div",
        "card",
        gauges.length > 0 ? table(["Gauge", "State", "On", "Rules", "Applied"], gauges.map(gaugeRow)) : none,
      ),
    ]),
  ];
}

/** @type {(rule: RuleLine) => View} */
function ruleItem({ spec, badges, budget, spent, share, last_run, error }) {
  const lastRun = last_run && h("a", { href: `#/runs/${last_run}` }, "Last run");
  return item(spec.id, h("strong", "", spec.id), badges.map(badge), [
    h(
      "p",
      "",
      spec.when && ["when ", h("code", "", spec.when)],
      spec.for && ` for ${spec.for}`,
      spec.dispatch && ` → ${spec.dispatch}`,
    ),
    budget && h("p", "", `Budget ${budget} for each key. The busiest has spent ${spent}. `, lastRun),
    budget && track(0, share, share >= 1 ? "bad" : "busy"),
    error && h("p", "toned bad", prose(clip(error, 400))),
  ]);
}

/** The hosts and keys on offer are those of the rule that is chosen. @param {{gauge: GaugeView}} props */
function SilenceFields({ gauge }) {
  const [chosen, choose] = useState("");
  const rules = gauge.rules.filter((rule) => !chosen || rule.spec.id === chosen);
  const keys = new Map(rules.flatMap((rule) => Object.entries(rule.keys)));
  const onChange = (/** @type {Event} */ event) => choose(/** @type {HTMLSelectElement} */ (event.target).value);
  const key = h("input", { name: "key", list: "keys", placeholder: "every key", autocomplete: "off" });
  return [
    h(
      "div",
      { onChange },
      field("Rule", select("rule", [["", "every rule"], ...gauge.rules.map((rule) => rule.spec.id)])),
    ),
    rules.every((rule) => rule.is_by_host) &&
      field("Host", select("host", [["", "every host"], ...gauge.hosts, ...gauge.unreachable])),
    field("Key", key, "The keys that it has seen are offered"),
    h(
      "datalist",
      { id: "keys" },
      ...[...keys].map(([value, label]) => h("option", { value, label: label || undefined })),
    ),
    field("For", input("lasts", "1h"), "Such as 30m or 2h"),
    field("Reason", input("reason"), "For the incidents that it holds back"),
  ];
}

/** @type {(gauge: GaugeView, visit: Visit) => DialogSpec} */
const silenceDialog = (gauge, visit) => ({
  title: `Silence ${gauge.name}`,
  content: mount(SilenceFields, { gauge }),
  verb: "Silence",
  send: ({ lasts, ...others }) => {
    const given = Object.entries(others).filter(([, value]) => value);
    return order(visit, "api/silences", { gauge: gauge.name, lasts, ...Object.fromEntries(given) });
  },
});

/** @type {(silence: SilenceLine, visit: Visit) => View} */
function silenceBanner({ text, switch: { gauge, part, host, key } }, visit) {
  const send = () => order(visit, "api/silences", { gauge, rule: part, host, key });
  const lift =
    visit.me.powers.includes("run") && mount(Form, { content: null, buttons: [h("button", "", "Lift")], send });
  return h("div", { key: text, class: "banner warn row apart" }, h("span", "", prose(text)), lift);
}

/** Each operator comes straight after what it reads, so that the arrows stay short. @type {(gauge: string, all: Operator[]) => Box[]} */
function operatorBoxes(gauge, all) {
  const used = all.filter((operator) => operator.users.some((user) => user.startsWith(`${gauge}/`)));
  /** @type {Operator[]} */
  const placed = [];
  const place = (/** @type {Operator} */ operator) => {
    const lacksAnInput = used.some((input) => operator.inputs.includes(input.id) && !placed.includes(input));
    if (placed.includes(operator) || lacksAnInput) return;
    placed.push(operator);
    used.filter((next) => next.inputs.includes(operator.id)).forEach(place);
  };
  used.forEach(place);
  return placed.map(({ id, operator, rate, users, dropped, set_aside }) => {
    const lost = dropped + set_aside;
    const tone = lost > 0 ? "warn" : "plain";
    const notes = [
      `${rate.toFixed(1)} events/s`,
      users.length > 1 && `shared by ${users.length}`,
      lost > 0 && `${lost} lost`,
    ];
    const edges = placed.flatMap((next, to) => (next.inputs.includes(id) ? [{ to, label: "", is_detour: false }] : []));
    return { title: operator, lines: [{ text: notes.filter(Boolean).join(" · "), tone }], tone, edges };
  });
}

/** @param {{name: string, host: string | null, pause: number}} props */
function Operators({ name, host, pause }) {
  /** @type {Polled<{hosts: {host: string, nodes: Operator[]}[]}>} */
  const polled = usePolled(
    () => ask("api/v1/graph"),
    () => 3 * pause,
  );
  const graphs = polled.data?.hosts.filter((graph) => !host || graph.host === host) ?? [];
  const drawn = graphs.map((graph) => ({ host: graph.host, boxes: operatorBoxes(name, graph.nodes) }));
  const richest = drawn.sort((a, b) => b.boxes.length - a.boxes.length)[0];
  const draw = () => (richest?.boxes.length ? diagram("The operators", richest.boxes) : empty("None are running", ""));
  return card("Operators", richest && h("span", "dim", `on ${richest.host}`), loaded(polled, draw));
}

/** Hosts keep few samples, and a stream only how it stands, so the page keeps what it has seen. @type {(known: Samples | undefined, events: CloudEvent[]) => Samples} */
function remember(known, events) {
  const samples = new Map(known);
  for (const [name, fresh] of Map.groupBy(events, seriesName)) {
    const all = new Map([...(samples.get(name) ?? []), ...fresh].map((event) => [event.id, event]));
    const sorted = [...all.values()].sort((a, b) => Date.parse(a.time) - Date.parse(b.time));
    samples.delete(name);
    samples.set(name, sorted.slice(-KEPT));
  }
  return new Map([...samples].slice(-SERIES_KEPT));
}

/** @param {{gauge: GaugeView, part: string, isProbe: boolean, host: string | null, pause: number}} props */
function Plots({ gauge, part, isProbe, host, pause }) {
  const [troubled] = useState({ hosts: new Set(/** @type {string[]} */ ([])) });
  troubled.hosts = new Set(gauge.incidents.flatMap((incident) => incident.hosts));
  /** @type {(host: string | null) => Promise<{events: CloudEvent[]}>} */
  const read = (host) =>
    isProbe
      ? ask(`api/v1/events?${search({ type: `${gauge.name}.${part}`, host, limit: String(SAMPLES) })}`)
      : ask("api/v1/subscriptions", { from: `${gauge.name}/${part}`, current: true });
  const load = async (/** @type {Samples | undefined} */ known) => {
    const others = isProbe && !host ? [...troubled.hosts].slice(0, TROUBLED) : [];
    const answers = await Promise.all([host, ...others].map(read));
    const events = answers.flatMap((answer) => answer.events).filter((event) => !host || event.host === host);
    return remember(known, events);
  };
  const { data, error, at } = usePolled(load, () => pause);
  const rules = gauge.rules.map((rule) => rule.spec).filter((rule) => [rule.from].flat().includes(part));
  const about = { conditions: rules.flatMap((rule) => rule.when ?? []), troubled: troubled.hosts, now: at ?? 0 };
  const cards = useMemo(() => data && plots(part, data, about), [data]);
  return [
    Boolean(error) && banner("warn", `The samples of ${part} are out of date: `, prose(reason(error))),
    cards?.length === 0 ? card(part, null, empty("Nothing to plot", "It has given no numbers yet.")) : cards,
  ];
}

/** @type {(gauge: GaugeView, visit: Visit) => Content} */
function heading(gauge, visit) {
  const maySilence = visit.me.powers.includes("run") && gauge.rules.length > 0;
  const others = gauge.problem_count - gauge.problems.length;
  const problems = gauge.problems.map((problem) => h("p", "", prose(clip(problem, 500))));
  return [
    h(
      "div",
      "row apart",
      h("div", "row", h("h1", "", gauge.name), gauge.badges.map(badge)),
      maySilence && h("button", { onClick: () => visit.open(silenceDialog(gauge, visit)) }, "Silence"),
    ),
    h(
      "p",
      "dim",
      "On ",
      h("code", "", gauge.on),
      `, and heard from on ${count(gauge.host_count, "host")}. Applied by ${gauge.signer}, `,
      when(gauge.applied),
      ".",
    ),
    unanswered(gauge.unreachable),
    gauge.silences.map((silence) => silenceBanner(silence, visit)),
    problems.length > 0 && banner("warn", problems, others > 0 && prose(`\`wvm doctor\` lists ${others} more.`)),
  ];
}

/** @param {Visit} visit */
export function GaugePage(visit) {
  const { id: name, pause } = visit;
  const host = visit.query.get("host")?.trim() || null;
  /** @type {Polled<GaugeView>} */
  const polled = usePolled(
    () => ask(`api/gauges/${name}`),
    () => pause,
  );
  return loaded(polled, (gauge) => {
    const parts = [
      ...(gauge.spec.probe ?? []).map(({ id }) => ({ part: id, isProbe: true })),
      ...(gauge.spec.stream ?? []).map(({ id }) => ({ part: id, isProbe: false })),
    ];
    const rules =
      gauge.rules.length > 0
        ? list(gauge.rules.map(ruleItem), 0)
        : empty("It has none", "Other gauges and subscribers read its events.");
    const incidents = list(gauge.incidents.map(incidentItem), gauge.incident_count, "#/incidents?show=open");
    return [
      heading(gauge, visit),
      gauge.incident_count > 0 && card("Open incidents", null, incidents),
      h("div", "columns", card("Rules", null, rules), mount(Operators, { name, host, pause })),
      parts.length > 0 && filters(`gauges/${name}`, field("Host", input("host", host, "all"))),
      h(
        "div",
        "columns",
        ...parts.slice(0, PARTS).map((it) => mount(Plots, { ...it, key: it.part, gauge, host, pause })),
      ),
      parts.length > PARTS && h("p", "dim", `${parts.length - PARTS} more probes and streams are not plotted.`),
    ];
  });
}
