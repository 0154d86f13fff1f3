// The ways to a desktop: from its chat, and from the settings.

import type { VNode } from "preact";
import { get } from "../api/http";
import { serving } from "../api/sandboxes";
import type { Chat, Sandbox } from "../api/types";
import { EndUser } from "../ui/EndUser";
import { useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";

export function DesktopOf({ chat: { sandbox, sandbox_state } }: { chat: Chat }): VNode | null {
  const { value } = useLoad(
    async () => (sandbox_state ? await get<Sandbox>(`/sandboxes/${sandbox}`) : undefined),
    [sandbox, !sandbox_state],
  );
  return value?.dormouse.services.includes("desktop") ? (
    <nav class="tasks" aria-label="Desktop">
      <a href={`#/desktop/${sandbox}`} class="tag tag-held">
        <Icon name="box" />
        Desktop
      </a>
    </nav>
  ) : null;
}

export function Desktops(): VNode | null {
  const { value } = useLoad(() => serving("desktop"), []);
  return value?.length ? (
    <>
      <h2>Desktops</h2>
      <div class="group">
        {value.map(({ sandboxID, dormouse: { name, agent, state, endUser } }) => (
          <a key={sandboxID} class="line tall" href={`#/desktop/${sandboxID}`}>
            <span class="two-lines">
              <span>{name ?? agent ?? sandboxID}</span>
              <small>{state}</small>
            </span>
            <EndUser id={endUser} />
            <Icon name="next" />
          </a>
        ))}
      </div>
    </>
  ) : null;
}
