// Addresses for the memory: the server's routes, the app's routes, and the parts of a note's path.

/** Returns the URL of one of the server's routes for the memory. */
export function memoryPath(suffix = "", query?: Record<string, string>): string {
  const path = `/api/v1/memory${suffix}`;
  return query ? `${path}?${new URLSearchParams(query).toString()}` : path;
}

type MemoryView = "folder" | "note" | "search" | "changes" | "unsaved";

/** Returns the app's route to a view of the memory. `argument` is a path, or a search's query. */
export function memoryRoute(view: MemoryView, argument = ""): string {
  return `#/memory/${view}/${encodeURIComponent(argument)}`;
}

/** Returns the attributes of a link to a file. A note opens in the app, and others in a new tab. */
export function memoryLink(path: string): { href: string; target?: string } {
  const isNote = /\.(md|txt)$/i.test(path);
  if (isNote) return { href: memoryRoute("note", path) };
  return { href: memoryPath("/file", { path }), target: "_blank" };
}

export function folderOf(path: string): string {
  return path.split("/").slice(0, -1).join("/");
}

/** Returns a note's name: that of its file without `.md`, or of its folder for `_index.md`. */
export function noteName(path: string): string {
  const stem = path.replace(/(\/_index)?\.md$/i, "");
  return stem.slice(stem.lastIndexOf("/") + 1);
}
