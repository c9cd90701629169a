// Describes elements for Preact. All text goes in as text: nothing here parses markup.

import { createElement } from "preact";

/** @type {(tag: string, attributes?: Record<string, unknown> | string, ...content: Content[]) => View} */
export function h(tag, attributes = {}, ...content) {
  // A text in place of the attributes is the class.
  const props = typeof attributes === "string" ? { class: attributes || undefined } : attributes;
  return createElement(tag, props, ...content);
}

/**
 * A part of the page that has a state of its own. Another `key` starts that state afresh.
 * @type {<Props>(component: (props: Props) => Content, props: Props & {key?: string}) => View}
 */
export const mount = (component, props) => createElement(component, props);
