// The form for a new chat: with which agent, and on which repository or in which sandbox.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { AGENTS_PATH, getJson } from "../api/http";
import type { Agent, Chat, Forge, NewChatRequest } from "../api/types";
import { FORGES_PATH } from "../repository/api";
import { ForgeEditor } from "../repository/Forges";
import { prepareCheckout, RepositoryPicker } from "../repository/RepositoryPicker";
import { chats, titleOf } from "../state/inbox";
import { Await, TopBar } from "../ui/components";
import { harnessName, joinDetails } from "../ui/format";
import { Field, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { type Progress, ProgressBar, startChat } from "./startChat";

interface NewChatProps {
  /** The chat from which the form was opened, whose sandbox the new chat would share. */
  sibling?: Chat;
  /** The agent to select at first. */
  agentName?: string;
}

/** Picks the agent that was asked for, else the sibling's, else the one that was used last. */
function defaultAgent(agents: Agent[], { sibling, agentName }: NewChatProps): Agent | undefined {
  const recentNames = (chats.value ?? []).map((chat) => chat.agent);
  for (const name of [agentName, sibling?.agent, ...recentNames]) {
    const agent = agents.find((candidate) => candidate.name === name);
    if (agent) return agent;
  }
  return agents.at(-1);
}

/** Returns one chat for each existing sandbox in which `agent` can run. */
function chatsWithUsableSandbox(agent: Agent | undefined, sibling: Chat | undefined): Chat[] {
  const usable = (chats.value ?? []).filter((chat) => {
    // A chat in an end user's sandbox is that end user's, so such a sandbox is offered only when
    // the form was opened from it.
    const isOffered = !chat.end_user || chat.sandbox === sibling?.sandbox;
    const hasHarness = chat.harness === agent?.harness || agent?.harness === "shell";
    return isOffered && hasHarness && chat.sandbox_state;
  });
  const isLastOfItsSandbox = (chat: Chat): boolean =>
    chat === usable.findLast(({ sandbox }) => sandbox === chat.sandbox);
  return usable.filter(isLastOfItsSandbox);
}

interface AgentPickerProps {
  agents: Agent[];
  selected?: Agent;
  onSelect: (agent: Agent) => void;
}

function AgentPicker({ agents, selected, onSelect }: AgentPickerProps): VNode {
  return (
    <>
      <h2 id="agent">Agent</h2>
      <div class="group">
        <div role="radiogroup" aria-labelledby="agent">
          {agents.map((agent) => (
            <label class="line tall">
              <input
                type="radio"
                name="agent"
                checked={agent === selected}
                onChange={() => onSelect(agent)}
              />
              <span class="two-lines">
                <span>{agent.name}</span>
                <small>{joinDetails(harnessName(agent.harness), agent.model)}</small>
              </span>
            </label>
          ))}
        </div>
        <a class="line action" href="#/setup">
          <Icon name="plus" />
          New agent
        </a>
      </div>
    </>
  );
}

interface SandboxPickerProps {
  /** One chat for each sandbox, by whose title the sandbox is named. */
  candidates: Chat[];
  selected?: string;
  onSelect: (sandbox: string) => void;
}

function SandboxPicker({ candidates, selected, onSelect }: SandboxPickerProps): VNode {
  const isOffered = candidates.some((chat) => chat.sandbox === selected);
  return (
    <Field
      label="Sandbox"
      hint="One that exists keeps its files, its sign-ins and what it may reach."
    >
      <select
        name="sandbox"
        value={isOffered ? selected : ""}
        onChange={(event) => onSelect(event.currentTarget.value)}
      >
        <option value="">A new one</option>
        {candidates.map((chat) => (
          <option value={chat.sandbox}>
            That of “{titleOf(chat)}”{chat.end_user && ` (end user: ${chat.end_user})`}
          </option>
        ))}
      </select>
    </Field>
  );
}

interface FormProps extends NewChatProps {
  agents: Agent[];
  forges: Forge[];
  onConnectForge: () => void;
}

function NewChatForm({ agents, forges, sibling, agentName, onConnectForge }: FormProps): VNode {
  const [agent, setAgent] = useState(defaultAgent(agents, { sibling, agentName }));
  const [sandbox, setSandbox] = useState(sibling?.sandbox);
  const [hasRepository, setHasRepository] = useState(false);
  const [progress, setProgress] = useState<Progress>();
  const action = useAction();
  const candidates = chatsWithUsableSandbox(agent, sibling);

  const start = action.submit(async (field) => {
    const options: NewChatRequest = field("repository")
      ? { repository: await prepareCheckout(field) }
      : { sandbox: field("sandbox") || undefined };
    await startChat(agent?.name ?? "", setProgress, options);
  });

  return (
    <form class="stack" onSubmit={start}>
      <AgentPicker agents={agents} selected={agent} onSelect={setAgent} />
      <RepositoryPicker
        forges={forges}
        onChange={setHasRepository}
        onConnectForge={onConnectForge}
      />
      {candidates.length > 0 && !hasRepository && (
        <SandboxPicker candidates={candidates} selected={sandbox} onSelect={setSandbox} />
      )}
      <ProgressBar progress={progress} />
      <Submit action={action}>Start the chat</Submit>
    </form>
  );
}

export function NewChat(props: NewChatProps): VNode {
  const choices = useLoad(
    () => Promise.all([getJson<Agent[]>(AGENTS_PATH), getJson<Forge[]>(FORGES_PATH)]),
    [],
  );
  const [isConnectingForge, setConnectingForge] = useState(false);
  const closeForgeEditor = (): void => {
    setConnectingForge(false);
    choices.reload();
  };
  return (
    <>
      <TopBar title="New chat" back="#/" />
      <div class="page">
        <Await on={choices}>
          {([agents, forges]) => (
            <NewChatForm
              {...props}
              agents={agents}
              forges={forges}
              onConnectForge={() => setConnectingForge(true)}
            />
          )}
        </Await>
        {isConnectingForge && <ForgeEditor forge={{}} onClose={closeForgeEditor} />}
      </div>
    </>
  );
}
