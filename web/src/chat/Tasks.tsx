// Links to a chat's task agents, each with its status.

import type { VNode } from "preact";
import type { Chat } from "../api/types";
import { tasksOf, titleOf } from "../state/inbox";
import { Spinner } from "../ui/Icon";

function statusOf(task: Chat): { kind: string; label: string } {
  if (task.approvals.length > 0) return { kind: "asking", label: "Needs you" };
  if (task.waiting > 0) return { kind: "working", label: "Working" };
  return { kind: "held", label: "Holding" };
}

function TaskLink({ task }: { task: Chat }): VNode {
  const { kind, label } = statusOf(task);
  return (
    <a href={`#/chat/${task.id}`} class={`tag tag-${kind}`}>
      {kind === "working" && <Spinner />}
      {titleOf(task)} · {label}
    </a>
  );
}

export function Tasks({ chat }: { chat: Chat }): VNode | null {
  const tasks = tasksOf(chat);
  if (tasks.length === 0) return null;
  return (
    <nav class="tasks" aria-label="Task agents">
      {tasks.map((task) => (
        <TaskLink key={task.id} task={task} />
      ))}
    </nav>
  );
}
