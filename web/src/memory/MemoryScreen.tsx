// What agents remember: its folders, and searching it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { explain, get, request } from "../api/http";
import { go, redirect } from "../state/route";
import { bytes, revealed } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import {
  Await,
  Bar,
  Empty,
  Field,
  IconButton,
  Problem,
  Sheet,
  Submit,
  VERBATIM,
} from "../ui/components";
import { type Status, folderOf, linkTo, memoryPath, nameOf, placeOf } from "./api";
import { Forget } from "./Forget";
import { History } from "./History";
import { NoteScreen } from "./NoteScreen";
import { Unsaved, listUnsaved } from "./Unsaved";

const PAGE = 200;

function Folder({ path }: { path: string }): VNode {
  const entries = useLoad(
    () => get<{ name: string; folder: boolean }[]>(memoryPath("/folder", { path })),
    [path],
  );
  const [shown, show] = useState(PAGE);
  const within = (name: string): string => (path ? `${path}/${name}` : name);
  return (
    <Await on={entries}>
      {(all) => (
        <div class="group">
          {all.slice(0, shown).map(({ name, folder }) => (
            <a
              class="line"
              {...(folder ? { href: placeOf("folder", within(name)) } : linkTo(within(name)))}
            >
              <Icon name={folder ? "folder" : "file"} />
              <span class="clip">{revealed(name)}</span>
            </a>
          ))}
          {all.length > shown && (
            <button type="button" class="line action" onClick={() => show(shown + PAGE)}>
              Show more of {all.length}
            </button>
          )}
        </div>
      )}
    </Await>
  );
}

function Results({ query }: { query: string }): VNode {
  const hits = useLoad(
    () => get<{ path: string; snippet: string }[]>(memoryPath("/search", { q: query })),
    [query],
  );
  return (
    <Await on={hits}>
      {(all) =>
        all.length === 0 ? (
          <Empty icon="file" title="No note has that" />
        ) : (
          <div class="group">
            {all.map(({ path, snippet }) => (
              <a class="line tall" {...linkTo(path)}>
                <span class="two-lines">
                  <span class="clip">{revealed(nameOf(path))}</span>
                  <small class="snippet">{revealed(snippet)}</small>
                </span>
              </a>
            ))}
          </div>
        )
      }
    </Await>
  );
}

function NewNote({ folder, onClose }: { folder: string; onClose: () => void }): VNode {
  const action = useAction();
  const submit = action.submit(async (field) => {
    const path = `${field("path").replace(/\.md$/i, "")}.md`;
    const status = /^workstreams\/([^/]+)\//.exec(path)?.[1];
    const about = `id: ${JSON.stringify(nameOf(path))}\ntype: note\naliases: []\n${status ? `status: ${status}\n` : ""}`;
    await request("PUT", memoryPath("/note", { path }), {
      text: `---\n${about}---\n${field("text")}\n`,
    });
    go(placeOf("note", path));
  });
  return (
    <Sheet title="New note" onClose={onClose}>
      <form class="stack" onSubmit={submit}>
        <Field label="Path" hint="Its last part is its id, by which other notes link to it.">
          <input
            name="path"
            required
            defaultValue={`${folder || "knowledge/facts"}/`}
            {...VERBATIM}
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

function Upkeep(): VNode {
  const [status, action] = [useLoad(() => get<Status>(memoryPath()), []), useAction()];
  const [[forgetting, setForgetting], zone] = [
    useState(false),
    Intl.DateTimeFormat().resolvedOptions().timeZone,
  ];
  const unsaved = useLoad(listUnsaved, []).value ?? [];
  const setZone = (): void =>
    action.run(() => request("PATCH", memoryPath(), { time_zone: zone }).then(status.reload));
  return (
    <>
      {status.value?.problems.map((problem) => (
        <Problem error={explain(new Error(problem))} />
      ))}
      <div class="group">
        {unsaved.length > 0 && (
          <a class="line action" href={placeOf("unsaved")}>
            <Icon name="file" />
            Unsaved work ({unsaved.length})
          </a>
        )}
        <a class="line action" href={placeOf("changes")}>
          <Icon name="branch" />
          What has changed
        </a>
        {status.value && status.value.time_zone !== zone && (
          <button type="button" class="line action" onClick={setZone}>
            <Icon name="globe" />
            Keep the timeline in {zone}
          </button>
        )}
        <button type="button" class="line action" onClick={() => setForgetting(true)}>
          <Icon name="close" />
          Forget something for good
        </button>
      </div>
      <Problem error={action.error} />
      {status.value && (
        <p class="note">
          {bytes(status.value.bytes)} ·{" "}
          {status.value.behind ? "its mirror is yet to follow" : "mirrored"} ·{" "}
          {status.value.time_zone}
        </p>
      )}
      {forgetting && <Forget onClose={() => setForgetting(false)} onDone={status.reload} />}
    </>
  );
}

export function MemoryScreen({ kind, what }: { kind?: string; what: string }): VNode {
  const [[adding, setAdding], action] = [useState(false), useAction()];
  if (kind === "note") return <NoteScreen path={what} />;
  if (kind === "changes") return <History path={what} />;
  if (kind === "unsaved") return <Unsaved />;
  const [query, folder] = kind === "search" ? [what, ""] : ["", what];
  const search = action.submit((field) => {
    (query ? redirect : go)(field("query") ? placeOf("search", field("query")) : "#/memory");
    return Promise.resolve();
  });
  return (
    <>
      <Bar
        title={folder ? revealed(nameOf(folder)) : "Memory"}
        back={what ? placeOf("folder", folderOf(folder)) : "#/"}
      >
        <IconButton icon="plus" label="New note" onClick={() => setAdding(true)} />
      </Bar>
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
        {query ? <Results query={query} /> : <Folder path={folder} />}
        {!what && <Upkeep />}
      </div>
      {adding && <NewNote folder={folder} onClose={() => setAdding(false)} />}
    </>
  );
}
