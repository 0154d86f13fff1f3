// What agents remember: browsing and searching the memory, adding a note, and its maintenance.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { asSentence, getJson, request } from "../api/http";
import type { MemoryEntry, MemoryStatus, SearchHit } from "../api/types";
import { navigate, redirect } from "../state/route";
import { Await, EmptyState, ErrorMessage, IconButton, TopBar } from "../ui/components";
import { Sheet } from "../ui/dialogs";
import { escapeInvisible, formatBytes, joinDetails, localTimeZone } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { ActionRow } from "../ui/rows";
import { folderOf, memoryLink, memoryPath, memoryRoute, noteName } from "./api";
import { Forget } from "./Forget";
import { MemoryHistory } from "./History";
import { NoteScreen } from "./NoteScreen";
import { listUnsaved, Unsaved } from "./Unsaved";

const PAGE_SIZE = 200;

function EntryLink({ parent, entry }: { parent: string; entry: MemoryEntry }): VNode {
  const path = parent ? `${parent}/${entry.name}` : entry.name;
  const link = entry.folder ? { href: memoryRoute("folder", path) } : memoryLink(path);
  return (
    <a class="line" {...link}>
      <Icon name={entry.folder ? "folder" : "file"} />
      <span class="clip">{escapeInvisible(entry.name)}</span>
    </a>
  );
}

function FolderListing({ path }: { path: string }): VNode {
  const entries = useLoad(() => getJson<MemoryEntry[]>(memoryPath("/folder", { path })), [path]);
  const [limit, setLimit] = useState(PAGE_SIZE);
  return (
    <Await on={entries}>
      {(loaded) => (
        <div class="group">
          {loaded.slice(0, limit).map((entry) => (
            <EntryLink parent={path} entry={entry} />
          ))}
          {loaded.length > limit && (
            <ActionRow onClick={() => setLimit(limit + PAGE_SIZE)}>
              Show more of {loaded.length}
            </ActionRow>
          )}
        </div>
      )}
    </Await>
  );
}

function HitList({ hits }: { hits: SearchHit[] }): VNode {
  if (hits.length === 0) return <EmptyState icon="file" title="No note has that" />;
  return (
    <div class="group">
      {hits.map(({ path, snippet }) => (
        <a class="line tall" {...memoryLink(path)}>
          <span class="two-lines">
            <span class="clip">{escapeInvisible(noteName(path))}</span>
            <small class="snippet">{escapeInvisible(snippet)}</small>
          </span>
        </a>
      ))}
    </div>
  );
}

function SearchResults({ query }: { query: string }): VNode {
  const hits = useLoad(() => getJson<SearchHit[]>(memoryPath("/search", { q: query })), [query]);
  return <Await on={hits}>{(loaded) => <HitList hits={loaded} />}</Await>;
}

function frontMatterFor(path: string): string {
  const lines = [`id: ${JSON.stringify(noteName(path))}`, "type: note", "aliases: []"];
  // A workstream's status is the name of the folder that it is in.
  const status = /^workstreams\/([^/]+)\//.exec(path)?.[1];
  if (status) lines.push(`status: ${status}`);
  return `---\n${lines.join("\n")}\n---\n`;
}

function NewNote({ folder, onClose }: { folder: string; onClose: () => void }): VNode {
  const action = useAction();
  const save = action.submit(async (field) => {
    const stem = field("path").replace(/\.md$/i, "");
    const path = `${stem}.md`;
    const text = `${frontMatterFor(path)}${field("text")}\n`;
    await request("PUT", memoryPath("/note", { path }), { text });
    navigate(memoryRoute("note", path));
  });
  return (
    <Sheet title="New note" onClose={onClose}>
      <form class="stack" onSubmit={save}>
        <Field label="Path" hint="Its last part is its id, by which other notes link to it.">
          <input
            name="path"
            required
            defaultValue={`${folder || "knowledge/facts"}/`}
            {...NO_AUTOCORRECT}
          />
        </Field>
        <Field label="Text">
          <textarea name="text" rows={5} />
        </Field>
        <Submit action={action}>Save</Submit>
      </form>
    </Sheet>
  );
}

function describeStatus({ bytes, behind, time_zone }: MemoryStatus): string {
  const mirror = behind ? "its mirror is yet to follow" : "mirrored";
  return joinDetails(formatBytes(bytes), mirror, time_zone);
}

function Maintenance(): VNode {
  const { value: status, reload } = useLoad(() => getJson<MemoryStatus>(memoryPath()), []);
  const { value: unsaved = [] } = useLoad(listUnsaved, []);
  const action = useAction();
  const [isForgetting, setForgetting] = useState(false);

  const timeZone = localTimeZone();
  const adoptTimeZone = (): void =>
    action.run(() => request("PATCH", memoryPath(), { time_zone: timeZone }).then(reload));

  return (
    <>
      {status?.problems.map((problem) => (
        <ErrorMessage error={asSentence(problem)} />
      ))}
      <div class="group">
        {unsaved.length > 0 && (
          <a class="line action" href={memoryRoute("unsaved")}>
            <Icon name="file" />
            Unsaved work ({unsaved.length})
          </a>
        )}
        <a class="line action" href={memoryRoute("changes")}>
          <Icon name="branch" />
          What has changed
        </a>
        {status && status.time_zone !== timeZone && (
          <ActionRow icon="globe" onClick={adoptTimeZone}>
            Keep the timeline in {timeZone}
          </ActionRow>
        )}
        <ActionRow icon="close" onClick={() => setForgetting(true)}>
          Forget something for good
        </ActionRow>
      </div>
      <ErrorMessage error={action.error} />
      {status && <p class="note">{describeStatus(status)}</p>}
      {isForgetting && <Forget onClose={() => setForgetting(false)} onDone={reload} />}
    </>
  );
}

/** Shows the results of `query` if there is one, and otherwise `folder`. */
function Explorer({ folder = "", query = "" }: { folder?: string; query?: string }): VNode {
  const [isAdding, setAdding] = useState(false);
  const action = useAction();
  const search = action.submit(async (field) => {
    const typed = field("query");
    const destination = typed ? memoryRoute("search", typed) : "#/memory";
    // Searches in a row share one entry in the browser's history.
    if (query) redirect(destination);
    else navigate(destination);
  });

  const isRoot = !folder && !query;
  const title = folder ? escapeInvisible(noteName(folder)) : "Memory";
  const back = isRoot ? "#/" : memoryRoute("folder", folderOf(folder));
  return (
    <>
      <TopBar title={title} back={back}>
        <IconButton icon="plus" label="New note" onClick={() => setAdding(true)} />
      </TopBar>
      <div class="page">
        <form role="search" class="field" onSubmit={search}>
          <input
            name="query"
            type="search"
            aria-label="Search the memory"
            placeholder="Search"
            defaultValue={query}
          />
        </form>
        {query ? <SearchResults query={query} /> : <FolderListing path={folder} />}
        {isRoot && <Maintenance />}
      </div>
      {isAdding && <NewNote folder={folder} onClose={() => setAdding(false)} />}
    </>
  );
}

/** Chooses the screen for a route that `memoryRoute` made. */
export function MemoryScreen({ view, argument }: { view?: string; argument: string }): VNode {
  switch (view) {
    case "note":
      return <NoteScreen path={argument} />;
    case "changes":
      return <MemoryHistory path={argument} />;
    case "unsaved":
      return <Unsaved />;
    case "search":
      return <Explorer query={argument} />;
    default:
      return <Explorer folder={argument} />;
  }
}
