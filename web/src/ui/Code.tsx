// Blocks of code, and patches.

import { signal } from "@preact/signals";
import type { VNode } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { IconButton } from "./components";
import { escapeInvisible } from "./format";

/** Longer code is shown without colours. */
const MAX_HIGHLIGHTED_LENGTH = 20_000;
const COPIED_NOTICE_MS = 1500;
const PATCH_LINE_CLASSES: Record<string, string> = { "+": "added", "-": "removed", "@": "hunk" };

const highlighter = signal<typeof import("./highlight") | undefined>(undefined);

async function loadHighlighter(): Promise<void> {
  try {
    highlighter.value = await import("./highlight");
  } catch {
    // Without the network, code stays plain.
  }
}

function CopyButton({ text }: { text: string }): VNode {
  const [isCopied, setCopied] = useState(false);
  const copy = async (): Promise<void> => {
    await navigator.clipboard.writeText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), COPIED_NOTICE_MS);
  };
  return (
    <IconButton
      icon={isCopied ? "check" : "copy"}
      label={isCopied ? "Copied" : "Copy code"}
      onClick={() => void copy()}
    />
  );
}

export function Code({ text, language = "" }: { text: string; language?: string }): VNode {
  const wantsColours = language !== "" && text.length < MAX_HIGHLIGHTED_LENGTH;
  useEffect(() => {
    if (wantsColours) void loadHighlighter();
  }, [wantsColours]);

  const highlight = wantsColours ? highlighter.value?.highlight : undefined;
  const content = useMemo(() => highlight?.(language, text) ?? text, [highlight, language, text]);
  return (
    <div class="code">
      <div class="code-top">
        <span>{language}</span>
        {isSecureContext && <CopyButton text={text} />}
      </div>
      <pre tabIndex={0}>
        <code>{content}</code>
      </pre>
    </div>
  );
}

function patchLineClass(line: string): string | undefined {
  const isFileHeader = line.startsWith("--- /");
  return isFileHeader ? "hunk" : PATCH_LINE_CLASSES[line.charAt(0)];
}

export function Patch({ text }: { text: string }): VNode {
  const lines = text.trimEnd().split("\n");
  return (
    <pre class="patch">
      {lines.map((line) => (
        <span class={patchLineClass(line)}>
          {line}
          {"\n"}
        </span>
      ))}
    </pre>
  );
}

/** A patch for a person to review. Invisible characters are spelt out, except a line's CRLF. */
export function ReviewPatch({ patch }: { patch: string }): VNode {
  return <Patch text={escapeInvisible(patch.replaceAll("\r\n", "\n"))} />;
}

export function LineCounts({ added, removed }: { added: number; removed: number }): VNode {
  return (
    <small class="counts">
      <ins>+{added}</ins> <del>−{removed}</del>
    </small>
  );
}
