// A chat's menu: renaming it, deleting it, and links to what else belongs to it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { chatPath, NO_TIMEOUT, request } from "../api/http";
import type { Chat } from "../api/types";
import { redirect } from "../state/route";
import { DangerButton } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { Field, Submit } from "../ui/forms";
import { useAction } from "../ui/hooks";

export function ChatMenu({ chat, onClose }: { chat: Chat; onClose: () => void }): VNode {
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);

  const deleteChat = async (): Promise<void> => {
    await request("DELETE", chatPath(chat.id), undefined, NO_TIMEOUT);
    redirect("#/");
  };
  const rename = action.submit(async (field) => {
    await request("PATCH", chatPath(chat.id), { title: field("title") });
    onClose();
  });

  if (isDeleting) {
    return (
      <Confirm title="Delete this chat?" verb="Delete" onConfirm={deleteChat} onClose={onClose}>
        Its messages and task agents go for good, and so do its sandbox and the files there, unless
        another chat uses that.
      </Confirm>
    );
  }
  return (
    <Sheet title="Chat" onClose={onClose}>
      <form class="stack" onSubmit={rename}>
        <Field label="Title">
          <input name="title" required maxLength={100} defaultValue={chat.title ?? ""} />
        </Field>
        <Submit action={action}>Rename</Submit>
      </form>
      <a class="button" href={`#/chat/${chat.id}/automation`}>
        Schedules and webhooks
      </a>
      <a class="button" href={`#/new/${chat.id}`}>
        New chat in this sandbox
      </a>
      <DangerButton onClick={() => setDeleting(true)}>Delete chat</DangerButton>
    </Sheet>
  );
}
