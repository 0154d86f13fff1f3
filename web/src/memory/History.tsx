// What agents and people have changed in the memory, and undoing it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { get, request } from "../api/http";
import { Patch } from "../ui/Code";
import { revealed, when } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Empty, Sheet, Submit } from "../ui/components";
import { type Commit, memoryPath, nameOf, placeOf } from "./api";

const PAGE = 50;
const MAX_COMMITS = 1000;

function Change({ commit, onClose }: { commit: Commit; onClose: () => void }): VNode {
  const [path, action] = [memoryPath(`/commits/${commit.id}`), useAction()];
  const files = useLoad(() => get<{ path: string; patch: string }[]>(path), [path]);
  return (
    <Sheet title={revealed(commit.subject)} onClose={onClose}>
      <Await on={files}>
        {(all) =>
          all.map((file) => (
            <div>
              <p class="note">{revealed(file.path)}</p>
              {file.patch && <Patch text={revealed(file.patch.replaceAll("\r\n", "\n"))} />}
            </div>
          ))
        }
      </Await>
      <form
        class="stack"
        onSubmit={action.submit(() => request("POST", `${path}/undo`).then(onClose))}
      >
        <Submit action={action}>Undo this change</Submit>
      </form>
    </Sheet>
  );
}

export function History({ path }: { path: string }): VNode {
  const [[limit, setLimit], [open, setOpen]] = [useState(PAGE), useState<Commit>()];
  const query = { limit: String(limit), ...(path ? { path } : { brief: "true" }) };
  const commits = useLoad(() => get<Commit[]>(memoryPath("/commits", query)), [path, limit]);
  const close = (): void => {
    setOpen(undefined);
    commits.reload();
  };
  const row = (commit: Commit): VNode => (
    <button type="button" class="line tall" onClick={() => setOpen(commit)}>
      <span class="two-lines">
        <span class="clip">{revealed(commit.subject)}</span>
        <small class="clip">
          {revealed(commit.author)} · {when(commit.time)} ·{" "}
          {revealed(commit.paths.map(nameOf).join(", "))}
        </small>
      </span>
      <Icon name="next" />
    </button>
  );
  return (
    <>
      <Bar title="Changes" back={path ? placeOf("note", path) : "#/memory"} />
      <div class="page">
        <Await on={commits}>
          {(all) =>
            all.length === 0 ? (
              <Empty icon="branch" title="Nobody has changed anything yet" />
            ) : (
              <div class="group">
                {all.map(row)}
                {all.length === limit && limit < MAX_COMMITS && (
                  <button
                    type="button"
                    class="line action"
                    onClick={() => setLimit(Math.min(limit * 4, MAX_COMMITS))}
                  >
                    Show older ones
                  </button>
                )}
              </div>
            )
          }
        </Await>
      </div>
      {open && <Change commit={open} onClose={close} />}
    </>
  );
}
