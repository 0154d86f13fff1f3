// The work that sandboxes could not save to the memory: reading, restoring and discarding it.

import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, NO_TIMEOUT, request, requestJson } from "../api/http";
import type { UnsavedWork } from "../api/types";
import { Await, DangerButton, EmptyState, TopBar } from "../ui/components";
import { Confirm } from "../ui/dialogs";
import { escapeInvisible, formatBytes, formatTime, splitLines } from "../ui/format";
import { Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { ActionRow } from "../ui/rows";
import { memoryPath } from "./api";

const MAX_LISTED = 1000;
const PAGE_SIZE = 50;

function FileChoices({ work }: { work: UnsavedWork }): VNode {
  const [limit, setLimit] = useState(PAGE_SIZE);
  const urlOf = (path: string): string => memoryPath(`/unsaved/${work.id}/file`, { path });
  return (
    <div class="group">
      {work.files.slice(0, limit).map(({ path, size }) => (
        <div class="line" key={path}>
          <input
            type="checkbox"
            name="paths"
            value={path}
            aria-label={`Restore ${escapeInvisible(path)}`}
          />
          <Icon name="file" />
          <a class="clip" href={urlOf(path)} target="_blank">
            {escapeInvisible(path)} ({formatBytes(size)})
          </a>
        </div>
      ))}
      {work.files.length > limit && (
        <ActionRow onClick={() => setLimit(limit + PAGE_SIZE)}>
          Show more of {work.files.length}
        </ActionRow>
      )}
    </div>
  );
}

function RestoreForm({ work, onChange }: { work: UnsavedWork; onChange: () => void }): VNode {
  const action = useAction();
  const [isDiscarding, setDiscarding] = useState(false);
  const workPath = memoryPath(`/unsaved/${work.id}`);

  const restore = action.submit(async (field) => {
    const paths = splitLines(field("paths"));
    await requestJson("POST", `${workPath}/restore`, { paths }, NO_TIMEOUT);
    onChange();
  });
  const discard = (): Promise<void> => request("DELETE", workPath).then(onChange);

  return (
    <>
      <form class="stack" onSubmit={restore}>
        <h2>
          {formatTime(work.time)} · sandbox {work.sandbox}
        </h2>
        <p class="note">{escapeInvisible(work.reason)}</p>
        <FileChoices work={work} />
        {work.files.length > 1 && <p class="note">Tick files to restore only those.</p>}
        <Submit action={action}>Restore</Submit>
        <DangerButton onClick={() => setDiscarding(true)}>Discard</DangerButton>
      </form>
      {isDiscarding && (
        <Confirm
          title="Discard this work?"
          verb="Discard"
          onConfirm={discard}
          onClose={() => setDiscarding(false)}
        >
          It is kept nowhere else.
        </Confirm>
      )}
    </>
  );
}

export function listUnsaved(): Promise<UnsavedWork[]> {
  return getJson<UnsavedWork[]>(memoryPath("/unsaved", { limit: String(MAX_LISTED) }));
}

export function Unsaved(): VNode {
  const unsaved = useLoad(listUnsaved, []);
  const renderWork = (loaded: UnsavedWork[]): ComponentChildren => {
    if (loaded.length === 0) return <EmptyState icon="file" title="Everything has been saved" />;
    return loaded.map((work) => (
      <RestoreForm key={work.id} work={work} onChange={unsaved.reload} />
    ));
  };
  return (
    <>
      <TopBar title="Unsaved work" back="#/memory" />
      <div class="page">
        <Await on={unsaved}>{renderWork}</Await>
      </div>
    </>
  );
}
