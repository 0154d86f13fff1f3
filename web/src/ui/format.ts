// Numbers, times and other programs' text, as people read them.

export function bytes(count: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  const scaled = count / 1000 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 10 ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power] ?? ""}`;
}

/** The time for today, the weekday for this week, and else the date. */
export function when(time: string | number): string {
  const [date, now] = [new Date(time), new Date()];
  if (date.toDateString() === now.toDateString())
    return date.toLocaleTimeString([], { hour: "numeric", minute: "2-digit" });
  if (now.getTime() - date.getTime() < 6 * 86_400_000)
    return date.toLocaleDateString([], { weekday: "short" });
  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return date.toLocaleDateString([], { month: "short", day: "numeric", year });
}

/** Without the sequences by which a program colours a terminal. */
export function plain(output: string): string {
  // eslint-disable-next-line no-control-regex
  return output.replace(/\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)?/g, "");
}

/** For what a person approves: letters that would hide or reorder others are spelt out. */
export function revealed(text: string): string {
  return text.replace(
    /[^\P{C}\n\t]/gu,
    (letter) => `\\u{${letter.codePointAt(0)?.toString(16) ?? ""}}`,
  );
}

/** Of a percent-encoded name, which need not be UTF-8. */
export function decoded(name: string): string {
  const toText = (run: string): string =>
    new TextDecoder().decode(Uint8Array.from(run.slice(1).split("%"), (hex) => parseInt(hex, 16)));
  return name.replace(/(%[0-9a-f]{2})+/gi, toText);
}

export function listOf(typed: string): string[] {
  return typed
    .split(/[\n,]/)
    .map((item) => item.trim())
    .filter(Boolean);
}

const HARNESSES: Record<string, string> = {
  assistant: "Assistant",
  builtin: "Built in",
  "claude-code": "Claude Code",
  codex: "Codex",
  shell: "Shell",
};

export function harnessName(name: string): string {
  return Object.hasOwn(HARNESSES, name) ? (HARNESSES[name] ?? name) : name;
}
