// Colours code. The library is large, so this is loaded with the first block that names a language.

import { common, createLowlight } from "lowlight";
import type { ComponentChild } from "preact";

const lowlight = createLowlight(common);

type SyntaxNode = ReturnType<typeof lowlight.highlight>["children"][number];

function renderNode(node: SyntaxNode): ComponentChild {
  if (node.type === "text") return node.value;
  if (node.type !== "element") return null;
  const classes = node.properties.className as string[];
  return <span class={classes.join(" ")}>{node.children.map(renderNode)}</span>;
}

export function highlight(language: string, code: string): ComponentChild {
  if (!lowlight.registered(language)) return code;
  return lowlight.highlight(language, code).children.map(renderNode);
}
