// The memory's routes, and the app's places for it.

export interface Status {
  time_zone: string;
  bytes: number;
  behind: boolean;
  problems: string[];
}

export interface Forgotten extends Status {
  dry_run: boolean;
  places: number;
  things: number;
  changes: { kind: string; name: string; places: number; sample: string | null }[];
  beyond_reach: string[];
}

export interface UnsavedWork {
  id: string;
  sandbox: string;
  time: string;
  reason: string;
  files: { path: string; size: number }[];
}

export interface Note {
  path: string;
  commit: string;
  text: string;
  linked: string;
  backlinks: { path: string; line: number }[];
}

export interface Commit {
  id: string;
  author: string;
  time: string;
  subject: string;
  paths: string[];
}

export function memoryPath(rest = "", query?: Record<string, string>): string {
  return `/api/v1/memory${rest}${query ? `?${new URLSearchParams(query).toString()}` : ""}`;
}

export function placeOf(
  kind: "folder" | "note" | "search" | "changes" | "unsaved",
  what = "",
): string {
  return `#/memory/${kind}/${encodeURIComponent(what)}`;
}

/** A note opens in the app, and any other file by itself. */
export function linkTo(path: string): { href: string; target?: string } {
  return /\.(md|txt)$/i.test(path)
    ? { href: placeOf("note", path) }
    : { href: memoryPath("/file", { path }), target: "_blank" };
}

export function folderOf(path: string): string {
  return path.split("/").slice(0, -1).join("/");
}

export function nameOf(path: string): string {
  return (
    path
      .replace(/(\/_index)?\.md$/i, "")
      .split("/")
      .pop() ?? path
  );
}
