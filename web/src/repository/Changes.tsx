// What a chat has changed in its repository, and its pull request.

import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { chatPath, getJson, NO_TIMEOUT, request } from "../api/http";
import type { Chat, Checkout, CheckoutDiff, FileDiff, RepositoryDetail } from "../api/types";
import { LineCounts, ReviewPatch } from "../ui/Code";
import { Await, EmptyState, ErrorMessage, TopBar } from "../ui/components";
import { Sheet } from "../ui/dialogs";
import { Disclosure } from "../ui/Disclosure";
import { escapeInvisible } from "../ui/format";
import { Field, Submit } from "../ui/forms";
import { type Loaded, useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { repositoryPath } from "./api";
import { saveSetupScript, SetupScriptField } from "./setupScript";

/** If more lines than this have changed in all, files start collapsed. */
const MAX_EXPANDED_LINES = 400;

interface ChangesProps {
  chat: Chat;
  checkout: Checkout;
}

interface SheetProps extends ChangesProps {
  onClose: () => void;
}

function ChangedFile({ file, startsOpen }: { file: FileDiff; startsOpen: boolean }): VNode {
  const summary = (
    <>
      <span class="clip">{escapeInvisible(file.path)}</span>
      {file.kind !== "modified" && <small class="tag">{file.kind}</small>}
      <LineCounts added={file.added} removed={file.removed} />
    </>
  );
  return (
    <Disclosure class="tool" summary={summary} startsOpen={startsOpen}>
      {() => (
        <>
          {file.patch && <ReviewPatch patch={file.patch} />}
          {file.cut && <p class="note">The rest is too long to show.</p>}
          {!file.cut && !file.patch && <p class="note">No lines of text have changed.</p>}
        </>
      )}
    </Disclosure>
  );
}

function ChangedFiles({
  diff: { files, more },
  base,
}: {
  diff: CheckoutDiff;
  base: string;
}): VNode {
  const changedLines = files.reduce((sum, file) => sum + file.added + file.removed, 0);
  return (
    <>
      {files.length === 0 && <EmptyState icon="branch" title={`Nothing differs from ${base}`} />}
      {files.map((file) => (
        <ChangedFile key={file.path} file={file} startsOpen={changedLines <= MAX_EXPANDED_LINES} />
      ))}
      {more && <p class="note">There are more changes than can be listed.</p>}
    </>
  );
}

/** Commits and pushes the changes, and opens a pull request unless one is open. */
function PublishSheet({ chat, checkout, onClose }: SheetProps): VNode {
  const action = useAction();
  const isUpdate = checkout.pull?.state === "open";
  const defaultTitle = isUpdate ? "" : chat.title;
  const publish = action.submit(async (field) => {
    const pull = { title: field("title"), body: field("body") };
    await request("POST", `${chatPath(chat.id)}/pull`, pull, NO_TIMEOUT);
    onClose();
  });
  return (
    <Sheet title={isUpdate ? "Update the pull request" : `Into ${checkout.base}`} onClose={onClose}>
      <form class="stack" onSubmit={publish}>
        <Field label={isUpdate ? "Commit message" : "Title"}>
          <input name="title" required defaultValue={defaultTitle ?? ""} />
        </Field>
        {!isUpdate && (
          <Field label="Description">
            <textarea name="body" rows={4} />
          </Field>
        )}
        <Submit action={action}>{isUpdate ? "Commit and push" : "Push and open it"}</Submit>
      </form>
    </Sheet>
  );
}

function SetupScriptSheet({ checkout, onClose }: Omit<SheetProps, "chat">): VNode {
  const repository = useLoad(() => getJson<RepositoryDetail>(repositoryPath(checkout)), []);
  const action = useAction();
  const save = action.submit((field) => saveSetupScript(checkout, field("script")).then(onClose));
  return (
    <Sheet title={checkout.name} onClose={onClose}>
      <Await on={repository}>
        {({ setup }) => (
          <form class="stack" onSubmit={save}>
            <SetupScriptField script={setup} />
            <Submit action={action}>Save</Submit>
          </form>
        )}
      </Await>
    </Sheet>
  );
}

interface PullRequestRowsProps {
  checkout: Checkout;
  onWatchChange: (watch: boolean) => void;
}

function PullRequestRows({
  checkout: { pull, watch },
  onWatchChange,
}: PullRequestRowsProps): VNode | null {
  if (!pull) return null;
  return (
    <>
      <a class="line action" href={pull.url} target="_blank" rel="noreferrer">
        <Icon name="branch" />
        <span>Pull request #{pull.number}</span>
        <small class="tag">{pull.state}</small>
      </a>
      {pull.state === "open" && (
        <label class="line">
          <input
            type="checkbox"
            defaultChecked={watch}
            onChange={(event) => onWatchChange(event.currentTarget.checked)}
          />
          Wake the agent for failed checks and comments
        </label>
      )}
    </>
  );
}

/** Loads a chat's diff, and loads it again whenever the chat has changed and is idle. */
function useDiff(chat: Chat): Loaded<CheckoutDiff> {
  const diff = useLoad(() => getJson<CheckoutDiff>(`${chatPath(chat.id)}/changes`, NO_TIMEOUT), []);
  const [loadedVersion, setLoadedVersion] = useState(chat.updated_at);
  useEffect(() => {
    if (chat.waiting > 0 || loadedVersion === chat.updated_at) return;
    setLoadedVersion(chat.updated_at);
    diff.reload();
  }, [chat.updated_at, chat.waiting]);
  return diff;
}

export function Changes({ chat, checkout }: ChangesProps): VNode {
  const diff = useDiff(chat);
  const [sheet, setSheet] = useState<"publish" | "script">();
  const watchAction = useAction();

  const setWatch = (watch: boolean): void =>
    watchAction.run(() => request("PATCH", chatPath(chat.id), { watch }));
  const closeSheet = (): void => {
    setSheet(undefined);
    if (sheet === "publish") diff.reload();
  };

  const hasOpenPull = checkout.pull?.state === "open";
  const canPublish = hasOpenPull ? diff.value?.unpushed : Boolean(diff.value?.files.length);
  const subtitle = (
    <p class="state">
      <span class="clip">
        {checkout.name} · {checkout.branch}
      </span>
    </p>
  );
  return (
    <>
      <TopBar title="Changes" back={`#/chat/${chat.id}`} subtitle={subtitle} />
      <div class="page">
        <div class="group">
          <PullRequestRows checkout={checkout} onWatchChange={setWatch} />
          <button type="button" class="line" onClick={() => setSheet("script")}>
            <span>Set-up script</span>
            <Icon name="next" />
          </button>
        </div>
        <ErrorMessage error={watchAction.error} />
        <Await on={diff}>{(loaded) => <ChangedFiles diff={loaded} base={checkout.base} />}</Await>
      </div>
      {canPublish && (
        <div class="foot">
          <button type="button" class="button primary" onClick={() => setSheet("publish")}>
            {hasOpenPull ? "Update the pull request" : "Open pull request"}
          </button>
        </div>
      )}
      {sheet === "publish" && <PublishSheet chat={chat} checkout={checkout} onClose={closeSheet} />}
      {sheet === "script" && <SetupScriptSheet checkout={checkout} onClose={closeSheet} />}
    </>
  );
}
