// What a chat has changed in its repository, and its pull request.

import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { UNHURRIED, call, chatPath, get, request } from "../api/http";
import type { Chat, Checkout } from "../api/types";
import { Patch } from "../ui/Code";
import { Folded } from "../chat/TranscriptItem";
import { revealed } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Empty, Field, Problem, Sheet, Submit } from "../ui/components";
import { type Detail, ScriptField, repositoryPath, saveScript } from "./setupScript";

interface FileDiff {
  path: string;
  kind: string;
  added: number;
  removed: number;
  patch: string;
  cut: boolean;
}

interface Diff {
  unpushed: boolean;
  files: FileDiff[];
  more: boolean;
}

interface Props {
  chat: Chat;
  checkout: Checkout;
}

/** Past this many lines in all, files start folded. */
const MAX_OPEN = 400;

function File({ file, open }: { file: FileDiff; open: boolean }): VNode {
  const summary = (
    <>
      <span class="clip">{revealed(file.path)}</span>
      {file.kind !== "modified" && <small class="tag">{file.kind}</small>}
      <small class="counts">
        <ins>+{file.added}</ins> <del>−{file.removed}</del>
      </small>
    </>
  );
  const inside = (): VNode => (
    <>
      {file.patch && <Patch text={revealed(file.patch.replaceAll("\r\n", "\n"))} />}
      {(file.cut || !file.patch) && (
        <p class="note">
          {file.cut ? "The rest is too long to show." : "No lines of text have changed."}
        </p>
      )}
    </>
  );
  return <Folded kind="tool" summary={summary} inside={inside} startsOpen={open} />;
}

function Publish({ chat, checkout, onClose }: Props & { onClose: () => void }): VNode {
  const [action, isOpen] = [useAction(), checkout.pull?.state === "open"];
  const submit = action.submit((field) =>
    request(
      "POST",
      `${chatPath(chat.id)}/pull`,
      { title: field("title"), body: field("body") },
      UNHURRIED,
    ).then(onClose),
  );
  return (
    <Sheet title={isOpen ? "Update the pull request" : `Into ${checkout.base}`} onClose={onClose}>
      <form class="stack" onSubmit={submit}>
        <Field label={isOpen ? "Commit message" : "Title"}>
          <input name="title" required defaultValue={isOpen ? "" : (chat.title ?? "")} />
        </Field>
        {!isOpen && (
          <Field label="Description">
            <textarea name="body" rows={4} />
          </Field>
        )}
        <Submit action={action}>{isOpen ? "Commit and push" : "Push and open it"}</Submit>
      </form>
    </Sheet>
  );
}

function Script({ checkout, onClose }: { checkout: Checkout; onClose: () => void }): VNode {
  const action = useAction();
  return (
    <Sheet title={checkout.name} onClose={onClose}>
      <Await on={useLoad(() => get<Detail>(repositoryPath(checkout)), [])}>
        {({ setup }) => (
          <form
            class="stack"
            onSubmit={action.submit((field) => saveScript(checkout, field("script")).then(onClose))}
          >
            <ScriptField script={setup} />
            <Submit action={action}>Save</Submit>
          </form>
        )}
      </Await>
    </Sheet>
  );
}

export function Changes({ chat, checkout }: Props): VNode {
  const diff = useLoad(
    () => call<Diff>("GET", `${chatPath(chat.id)}/changes`, undefined, UNHURRIED),
    [],
  );
  const [[sheet, show], watching, { pull }] = [
    useState<"publish" | "script">(),
    useAction(),
    checkout,
  ];
  const [seen, see] = useState(chat.updated_at);
  useEffect(() => {
    if (chat.waiting > 0 || seen === chat.updated_at) return;
    see(chat.updated_at);
    diff.reload();
  }, [chat.updated_at, chat.waiting]);
  const close = (): void => {
    show(undefined);
    if (sheet === "publish") diff.reload();
  };
  const canPublish =
    diff.value && (pull?.state === "open" ? diff.value.unpushed : diff.value.files.length > 0);
  const below = (
    <p class="state">
      <span class="clip">
        {checkout.name} · {checkout.branch}
      </span>
    </p>
  );
  return (
    <>
      <Bar title="Changes" back={`#/chat/${chat.id}`} below={below} />
      <div class="page">
        <div class="group">
          {pull && (
            <a class="line action" href={pull.url} target="_blank" rel="noreferrer">
              <Icon name="branch" />
              <span>Pull request #{pull.number}</span>
              <small class="tag">{pull.state}</small>
            </a>
          )}
          {pull?.state === "open" && (
            <label class="line">
              <input
                type="checkbox"
                defaultChecked={checkout.watch}
                onChange={({ currentTarget: { checked } }) =>
                  watching.run(() => request("PATCH", chatPath(chat.id), { watch: checked }))
                }
              />
              Wake the agent for failed checks and comments
            </label>
          )}
          <button type="button" class="line" onClick={() => show("script")}>
            <span>Set-up script</span>
            <Icon name="next" />
          </button>
        </div>
        <Problem error={watching.error} />
        <Await on={diff}>
          {({ files, more }) => (
            <>
              {files.length === 0 && (
                <Empty icon="branch" title={`Nothing differs from ${checkout.base}`} />
              )}
              {files.map((file) => (
                <File
                  key={file.path}
                  file={file}
                  open={files.reduce((sum, one) => sum + one.added + one.removed, 0) <= MAX_OPEN}
                />
              ))}
              {more && <p class="note">There are more changes than can be listed.</p>}
            </>
          )}
        </Await>
      </div>
      {canPublish && (
        <div class="foot">
          <button type="button" class="button primary" onClick={() => show("publish")}>
            {pull?.state === "open" ? "Update the pull request" : "Open pull request"}
          </button>
        </div>
      )}
      {sheet === "publish" && <Publish chat={chat} checkout={checkout} onClose={close} />}
      {sheet === "script" && <Script checkout={checkout} onClose={close} />}
    </>
  );
}
