// Code, and changes to it.

import { signal } from "@preact/signals";
import type { VNode } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { IconButton } from "./components";

/** Longer code is shown plain. */
const MAX_COLOURED = 20_000;
const MARKS: Record<string, string> = { "+": "added", "-": "removed", "@": "hunk" };

const colours = signal<typeof import("./highlight") | undefined>(undefined);

export function Code({ text, language = "" }: { text: string; language?: string }): VNode {
  const [copied, setCopied] = useState(false);
  const wanted = language !== "" && text.length < MAX_COLOURED;
  useEffect(() => {
    if (wanted)
      import("./highlight").then(
        (loaded) => (colours.value = loaded),
        () => undefined,
      );
  }, [wanted]);
  const { highlight } = (wanted && colours.value) || {};
  const shown = useMemo(() => highlight?.(language, text) ?? text, [highlight, language, text]);
  const copy = (): void =>
    void navigator.clipboard.writeText(text).then(() => {
      setCopied(true);
      setTimeout(setCopied, 1500, false);
    });
  return (
    <div class="code">
      <div class="code-top">
        <span>{language}</span>
        {isSecureContext && (
          <IconButton
            icon={copied ? "check" : "copy"}
            label={copied ? "Copied" : "Copy code"}
            onClick={copy}
          />
        )}
      </div>
      <pre tabIndex={0}>
        <code>{shown}</code>
      </pre>
    </div>
  );
}

export function Patch({ text }: { text: string }): VNode {
  const line = (one: string): VNode => (
    <span class={MARKS[one.startsWith("--- /") ? "@" : one.charAt(0)]}>
      {one}
      {"\n"}
    </span>
  );
  return <pre class="patch">{text.trimEnd().split("\n").map(line)}</pre>;
}
