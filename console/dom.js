// Makes elements. All text goes in as text: nothing here parses markup.

/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
function fill(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodes(content));
  return element;
}

/** @type {(content: Content) => (Node | string)[]} */
function nodes(content) {
  if (Array.isArray(content)) return content.flatMap(nodes);
  if (content === false || content === null || content === undefined || content === "") return [];
  return [content instanceof Node ? content : String(content)];
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes | string} attributes A text is its class.
 * @param {Content[]} content
 */
export function h(tag, attributes = {}, ...content) {
  return fill(document.createElement(tag), typeof attributes === "string" ? { class: attributes || null } : attributes, content);
}

/** @type {(tag: string, attributes: Attributes, ...content: Content[]) => SVGElement} */
export const svg = (tag, attributes, ...content) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, content);

/** @type {(selector: string) => HTMLElement} */
export const part = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/**
 * Puts new content in a place, and keeps what has not changed: a selection, the focus and what is open survive a refresh.
 * @param {Element} place
 * @param {Content[]} content
 */
export function show(place, ...content) {
  reconcile(place, nodes(content).map((it) => (it instanceof Node ? it : new Text(it))));
}

/** @type {(place: Element, fresh: Node[]) => void} */
function reconcile(place, fresh) {
  const old = [...place.childNodes];
  fresh.forEach((node, index) => {
    const known = old[index];
    if (known === node) return;
    if (known instanceof HTMLDetailsElement && node instanceof HTMLDetailsElement && known.id === node.id) node.open = known.open;
    if (!known) place.append(node);
    // A button or a form has listeners, which know more than its attributes say.
    else if (known instanceof Element && node instanceof Element && !node.isConnected && !node.matches("button, form") && known.cloneNode().isEqualNode(node.cloneNode())) {
      reconcile(known, [...node.childNodes]);
    } else if (node.isConnected || !known.isEqualNode(node)) place.replaceChild(node, known.parentNode === place ? known : place.appendChild(new Text()));
  });
  while (place.childNodes.length > fresh.length) place.lastChild?.remove();
}
