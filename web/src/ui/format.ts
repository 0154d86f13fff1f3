// Formats numbers, times and other programs' text for people, and splits what people type.

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];
const DAY_MS = 86_400_000;

export function formatBytes(count: number): string {
  const magnitude = Math.floor(Math.log10(Math.max(count, 1)) / 3);
  const power = Math.min(magnitude, BYTE_UNITS.length - 1);
  const scaled = count / 1000 ** power;
  const decimals = power > 0 && scaled < 10 ? 1 : 0;
  return `${scaled.toFixed(decimals)} ${BYTE_UNITS[power] ?? ""}`;
}

/** Formats a past time briefly: the hour for today, the weekday for this week, else the date. */
export function formatTime(time: string | number): string {
  const date = new Date(time);
  const now = new Date();
  if (date.toDateString() === now.toDateString()) {
    return date.toLocaleTimeString([], { hour: "numeric", minute: "2-digit" });
  }
  if (now.getTime() - date.getTime() < 6 * DAY_MS) {
    return date.toLocaleDateString([], { weekday: "short" });
  }
  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return date.toLocaleDateString([], { month: "short", day: "numeric", year });
}

export function formatDateAndTime(time: string): string {
  return new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

export function localTimeZone(): string {
  return Intl.DateTimeFormat().resolvedOptions().timeZone;
}

/** Joins the parts that are present with dots, for a line of details. */
export function joinDetails(...parts: (string | number | false | null | undefined)[]): string {
  return parts.filter(Boolean).join(" · ");
}

/** Removes the escape sequences by which a program colours a terminal. */
export function stripAnsi(output: string): string {
  // eslint-disable-next-line no-control-regex
  return output.replace(/\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)?/g, "");
}

/** Spells out characters that could hide or reorder others, so that text cannot mislead. */
export function escapeInvisible(text: string): string {
  return text.replace(/[^\P{C}\n\t]/gu, (character) => {
    const hex = character.codePointAt(0)?.toString(16) ?? "";
    return `\\u{${hex}}`;
  });
}

/** Decodes a percent-encoded name. Unlike `decodeURIComponent`, it accepts invalid UTF-8. */
export function percentDecode(name: string): string {
  return name.replace(/(%[0-9a-f]{2})+/gi, (escapes) => {
    const hexPairs = escapes.slice(1).split("%");
    const bytes = Uint8Array.from(hexPairs, (hex) => parseInt(hex, 16));
    return new TextDecoder().decode(bytes);
  });
}

/** Splits a typed list at commas and line breaks. */
export function splitList(typed: string): string[] {
  return typed
    .split(/[\n,]/)
    .map((item) => item.trim())
    .filter(Boolean);
}

/** Returns the lines of a text that are not empty. */
export function splitLines(text: string): string[] {
  return text.split("\n").filter(Boolean);
}

const HARNESS_NAMES = new Map([
  ["assistant", "Assistant"],
  ["builtin", "Built in"],
  ["claude-code", "Claude Code"],
  ["codex", "Codex"],
  ["shell", "Shell"],
]);

/** Returns the name under which a harness is shown. */
export function harnessName(name = ""): string {
  return HARNESS_NAMES.get(name) ?? name;
}
