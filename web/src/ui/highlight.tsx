// Colours code. It is large, and is loaded when the first block that names a language is shown.

import { common, createLowlight } from "lowlight";
import type { ComponentChild } from "preact";

const lowlight = createLowlight(common);

type Node = ReturnType<typeof lowlight.highlight>["children"][number];

function draw(node: Node): ComponentChild {
  if (node.type !== "element") return node.type === "text" ? node.value : null;
  return (
    <span class={(node.properties.className as string[]).join(" ")}>{node.children.map(draw)}</span>
  );
}

export function highlight(language: string, code: string): ComponentChild {
  return lowlight.registered(language)
    ? lowlight.highlight(language, code).children.map(draw)
    : code;
}
