// The name tree, or what a query finds in it.

import { useState } from "preact/hooks";
import { ask, search, usePolled } from "./api.js";
import { h, mount } from "./dom.js";
import { field, filters, input } from "./forms.js";
import { badge, banner, loaded, prose, row, table } from "./parts.js";

const SHOWN = 200;
const EVERY = 3000;
const OPEN_AT_FIRST = ["/hosts", "/services"];

/** @type {(query: string) => Polled<{names: Named[], error: string | null}>} */
const useNames = (query) =>
  usePolled(
    () => ask(`api/names?${search({ query })}`),
    () => EVERY,
  );

/** @type {(entry: Named) => View} */
const kind = (entry) =>
  badge({ text: entry.down ? `${entry.kind}, down` : entry.kind, tone: entry.down || entry.error ? "bad" : "plain" });

/** @type {(entry: Named) => Content} */
function attributes({ resident, attributes, error }) {
  const pairs = Object.entries(attributes).map((pair) => pair.join("="));
  return [[resident, ...pairs].join(" "), error && [" ", prose(error)]];
}

/** @type {(entry: Named) => string} */
const keyOf = ({ name, target, host }) => `${name} ${target} ${host}`;

/** @type {(names: Named[]) => Content} */
const more = (names) => names.length > SHOWN && h("p", "dim", `and ${names.length - SHOWN} more: narrow the query`);

/** What lies beneath a name is fetched while the name is open. @param {{entry: Named}} props */
function Branch({ entry }) {
  const [isOpen, setOpen] = useState(OPEN_AT_FIRST.includes(entry.name));
  const place = [entry.target && `→ ${entry.target} `, entry.kind !== "host" && entry.host && `on ${entry.host} `];
  const label = [
    h("strong", "", entry.name.split("/").at(-1)),
    entry.kind !== "directory" && [" ", kind(entry)],
    h("span", "dim", " ", place, attributes(entry)),
  ];
  if (entry.kind !== "directory" && !(entry.kind === "host" && !entry.target)) return h("li", "", label);
  const onToggle = (/** @type {ToggleEvent} */ event) => setOpen(event.newState === "open");
  return h(
    "li",
    "",
    h("details", { open: isOpen, onToggle }, h("summary", "", label), isOpen && mount(Level, { path: entry.name })),
  );
}

/** @param {{path: string}} props @returns {Content} */
function Level({ path }) {
  return loaded(useNames(`${path}/*`), ({ names }) => {
    const branches = names.slice(0, SHOWN).map((entry) => mount(Branch, { key: keyOf(entry), entry }));
    return [h("ul", "tree", branches, names.length === 0 && h("li", "dim", "nothing here")), more(names)];
  });
}

/** The same rows as `wvm ls`. @param {{query: string}} props */
function Found({ query }) {
  const nameRow = (/** @type {Named} */ entry) =>
    row(keyOf(entry), [
      [h("strong", "", entry.name), entry.target && ` → ${entry.target}`],
      kind(entry),
      entry.host,
      h("span", "dim", attributes(entry)),
    ]);
  return loaded(useNames(query), ({ names, error }) =>
    error
      ? banner("warn", prose(error))
      : h(
          "div",
          "card",
          table(["Name", "Kind", "Host", "Attributes"], names.slice(0, SHOWN).map(nameRow)),
          more(names),
        ),
  );
}

/** @param {Visit} visit */
export function NamesPage(visit) {
  const query = visit.query.get("query")?.trim();
  return [
    h("h1", "", "Names"),
    filters("names", h("div", "grow", field("Query", input("query", query, "/services/... or role=db")))),
    query ? mount(Found, { query }) : h("div", "card", mount(Level, { path: "" })),
  ];
}
