// The work that sandboxes could not save: reading it, restoring it and discarding it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { UNHURRIED, call, get, request } from "../api/http";
import { bytes, revealed, when } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Confirm, Empty, Submit } from "../ui/components";
import { type UnsavedWork, memoryPath } from "./api";

const MAX_LISTED = "1000";
const PAGE = 50;

function Work({ work, onChange }: { work: UnsavedWork; onChange: () => void }): VNode {
  const action = useAction();
  const [discarding, setDiscarding] = useState(false);
  const [shown, setShown] = useState(PAGE);
  const path = `/unsaved/${work.id}`;
  const restore = action.submit(async (field) => {
    const paths = field("paths").split("\n").filter(Boolean);
    await call("POST", memoryPath(`${path}/restore`), { paths }, UNHURRIED);
    onChange();
  });
  const form = (
    <form class="stack" onSubmit={restore}>
      <h2>
        {when(work.time)} · sandbox {work.sandbox}
      </h2>
      <p class="note">{revealed(work.reason)}</p>
      <div class="group">
        {work.files.slice(0, shown).map((file) => (
          <div class="line" key={file.path}>
            <input
              type="checkbox"
              name="paths"
              value={file.path}
              aria-label={`Restore ${revealed(file.path)}`}
            />
            <Icon name="file" />
            <a class="clip" href={memoryPath(`${path}/file`, { path: file.path })} target="_blank">
              {revealed(file.path)} ({bytes(file.size)})
            </a>
          </div>
        ))}
        {work.files.length > shown && (
          <button type="button" class="line action" onClick={() => setShown(shown + PAGE)}>
            Show more of {work.files.length}
          </button>
        )}
      </div>
      {work.files.length > 1 && <p class="note">Tick files to restore only those.</p>}
      <Submit action={action}>Restore</Submit>
      <button type="button" class="button danger-text" onClick={() => setDiscarding(true)}>
        Discard
      </button>
    </form>
  );
  return (
    <>
      {form}
      {discarding && (
        <Confirm
          title="Discard this work?"
          verb="Discard"
          work={() => request("DELETE", memoryPath(path)).then(onChange)}
          onClose={() => setDiscarding(false)}
        >
          It is kept nowhere else.
        </Confirm>
      )}
    </>
  );
}

export function listUnsaved(): Promise<UnsavedWork[]> {
  return get<UnsavedWork[]>(memoryPath("/unsaved", { limit: MAX_LISTED }));
}

export function Unsaved(): VNode {
  const unsaved = useLoad(listUnsaved, []);
  return (
    <>
      <Bar title="Unsaved work" back="#/memory" />
      <div class="page">
        <Await on={unsaved}>
          {(all) =>
            all.length === 0 ? (
              <Empty icon="file" title="Everything has been saved" />
            ) : (
              all.map((work) => <Work key={work.id} work={work} onChange={unsaved.reload} />)
            )
          }
        </Await>
      </div>
    </>
  );
}
