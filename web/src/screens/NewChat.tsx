// A new chat: with which agent, and on which repository or in which sandbox.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { get } from "../api/http";
import type { Agent, Chat, Forge } from "../api/types";
import { FORGES, ForgeEditor } from "../repository/Forges";
import { Picker, pickedIn } from "../repository/RepositoryPicker";
import { chats, titleOf } from "../state/inbox";
import { harnessName } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Field, Submit } from "../ui/components";
import { type Progress, ProgressBar, startChat } from "./startChat";

interface FormProps {
  agents: Agent[];
  forges: Forge[];
  beside?: Chat;
  agent?: string;
  onConnect: () => void;
}

function Form({ agents, forges, beside, agent: wanted, onConnect }: FormProps): VNode {
  const likely = [{ agent: wanted }, beside, ...(chats.value ?? [])]
    .map((chat) => agents.find(({ name }) => name === chat?.agent))
    .find(Boolean);
  const [[chosen, choose], [progress, show], action] = [
    useState(likely ?? agents.at(-1)),
    useState<Progress>(),
    useAction(),
  ];
  const [box, setBox] = useState(beside?.sandbox);
  const [picked, setPicked] = useState(false);
  // A chat in an end user's sandbox is that end user's, so one is offered only when the form was opened from it.
  const offered =
    chats.value?.filter((chat) => !chat.end_user || chat.sandbox === beside?.sandbox) ?? [];
  const fitting = offered.filter(
    (chat) =>
      chat.sandbox_state && (chat.harness === chosen?.harness || chosen?.harness === "shell"),
  );
  const boxes = fitting.filter(
    (chat) => chat === fitting.findLast(({ sandbox }) => sandbox === chat.sandbox),
  );
  return (
    <form
      class="stack"
      onSubmit={action.submit(async (field) =>
        startChat(
          chosen?.name ?? "",
          show,
          field("repository")
            ? { repository: await pickedIn(field) }
            : { sandbox: field("sandbox") || undefined },
        ),
      )}
    >
      <h2 id="agent">Agent</h2>
      <div class="group">
        <div role="radiogroup" aria-labelledby="agent">
          {agents.map((agent) => (
            <label class="line tall">
              <input
                type="radio"
                name="agent"
                checked={agent === chosen}
                onChange={() => choose(agent)}
              />
              <span class="two-lines">
                <span>{agent.name}</span>
                <small>
                  {[harnessName(agent.harness), agent.model].filter(Boolean).join(" · ")}
                </small>
              </span>
            </label>
          ))}
        </div>
        <a class="line action" href="#/setup">
          <Icon name="plus" />
          New agent
        </a>
      </div>
      <Picker forges={forges} onPick={setPicked} onConnect={onConnect} />
      {boxes.length > 0 && !picked && (
        <Field
          label="Sandbox"
          hint="One that exists keeps its files, its sign-ins and what it may reach."
        >
          <select
            name="sandbox"
            value={boxes.some((chat) => chat.sandbox === box) ? box : ""}
            onChange={(event) => setBox(event.currentTarget.value)}
          >
            <option value="">A new one</option>
            {boxes.map((chat) => (
              <option value={chat.sandbox}>
                That of “{titleOf(chat)}”{chat.end_user && ` (end user: ${chat.end_user})`}
              </option>
            ))}
          </select>
        </Field>
      )}
      <ProgressBar progress={progress} />
      <Submit action={action}>Start the chat</Submit>
    </form>
  );
}

export function NewChat({ beside, agent }: { beside?: Chat; agent?: string }): VNode {
  const known = useLoad(
    () => Promise.all([get<Agent[]>("/api/v1/agents"), get<Forge[]>(FORGES)]),
    [],
  );
  const [connecting, setConnecting] = useState(false);
  const close = (): void => {
    setConnecting(false);
    known.reload();
  };
  return (
    <>
      <Bar title="New chat" back="#/" />
      <div class="page">
        <Await on={known}>
          {([agents, forges]) => (
            <Form
              agents={agents}
              forges={forges}
              beside={beside}
              agent={agent}
              onConnect={() => setConnecting(true)}
            />
          )}
        </Await>
        {connecting && <ForgeEditor forge={{}} onClose={close} />}
      </div>
    </>
  );
}
