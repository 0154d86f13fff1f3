// What agents and people have changed in the memory, and undoing it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, request } from "../api/http";
import type { Commit, FilePatch } from "../api/types";
import { ReviewPatch } from "../ui/Code";
import { Await, EmptyState, TopBar } from "../ui/components";
import { Sheet } from "../ui/dialogs";
import { escapeInvisible, formatTime } from "../ui/format";
import { Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { ActionRow, ItemRow } from "../ui/rows";
import { memoryPath, memoryRoute, noteName } from "./api";

const INITIAL_COMMITS = 50;
const MAX_COMMITS = 1000;

function FileChange({ file }: { file: FilePatch }): VNode {
  return (
    <div>
      <p class="note">{escapeInvisible(file.path)}</p>
      {file.patch && <ReviewPatch patch={file.patch} />}
    </div>
  );
}

function CommitSheet({ commit, onClose }: { commit: Commit; onClose: () => void }): VNode {
  const path = memoryPath(`/commits/${commit.id}`);
  const files = useLoad(() => getJson<FilePatch[]>(path), [path]);
  const action = useAction();
  const undo = action.submit(() => request("POST", `${path}/undo`).then(onClose));
  return (
    <Sheet title={escapeInvisible(commit.subject)} onClose={onClose}>
      <Await on={files}>{(loaded) => loaded.map((file) => <FileChange file={file} />)}</Await>
      <form class="stack" onSubmit={undo}>
        <Submit action={action}>Undo this change</Submit>
      </form>
    </Sheet>
  );
}

function CommitRow({ commit, onClick }: { commit: Commit; onClick: () => void }): VNode {
  const author = escapeInvisible(commit.author);
  const notes = escapeInvisible(commit.paths.map(noteName).join(", "));
  return (
    <ItemRow
      title={escapeInvisible(commit.subject)}
      detail={`${author} · ${formatTime(commit.time)} · ${notes}`}
      onClick={onClick}
    />
  );
}

/** Lists the commits that changed the note at `path`, or all commits if that is empty. */
export function MemoryHistory({ path }: { path: string }): VNode {
  const [limit, setLimit] = useState(INITIAL_COMMITS);
  const [selected, setSelected] = useState<Commit>();
  const filter: Record<string, string> = path ? { path } : { brief: "true" };
  const url = memoryPath("/commits", { limit: String(limit), ...filter });
  const commits = useLoad(() => getJson<Commit[]>(url), [url]);

  const showOlder = (): void => setLimit(Math.min(limit * 4, MAX_COMMITS));
  const close = (): void => {
    setSelected(undefined);
    commits.reload();
  };

  const renderCommits = (loaded: Commit[]): VNode => {
    if (loaded.length === 0) {
      return <EmptyState icon="branch" title="Nobody has changed anything yet" />;
    }
    const mayHaveOlder = loaded.length === limit && limit < MAX_COMMITS;
    return (
      <div class="group">
        {loaded.map((commit) => (
          <CommitRow commit={commit} onClick={() => setSelected(commit)} />
        ))}
        {mayHaveOlder && <ActionRow onClick={showOlder}>Show older ones</ActionRow>}
      </div>
    );
  };

  return (
    <>
      <TopBar title="Changes" back={path ? memoryRoute("note", path) : "#/memory"} />
      <div class="page">
        <Await on={commits}>{renderCommits}</Await>
      </div>
      {selected && <CommitSheet commit={selected} onClose={close} />}
    </>
  );
}
