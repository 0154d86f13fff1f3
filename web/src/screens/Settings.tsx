// The settings screen. Most of its sections are in files of their own.

import type { VNode } from "preact";
import { getJson } from "../api/http";
import type { ServerStatus } from "../api/types";
import { DesktopList } from "../desktop/links";
import { Forges } from "../repository/Forges";
import {
  pushIsOn,
  pushUnavailableReason,
  sendTestPush,
  turnPushOff,
  turnPushOn,
} from "../state/push";
import { session } from "../state/session";
import { Connections } from "../tools/Connections";
import { ErrorMessage, TopBar } from "../ui/components";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { ActionRow } from "../ui/rows";
import { Agents } from "./Agents";
import { Devices } from "./Devices";
import { Quota } from "./Quota";
import { Secrets } from "./Secrets";

function Notifications(): VNode {
  const action = useAction();
  const unavailableReason = pushUnavailableReason();
  const isOn = pushIsOn.value;
  const toggle = (): void => action.run(isOn ? turnPushOff : turnPushOn);
  return (
    <>
      <div class="group">
        <div class="line tall">
          <span class="two-lines">
            <span>{isOn ? "On" : "Off"} for this device</span>
            <small>{unavailableReason ?? "When a turn finishes, fails or needs you"}</small>
          </span>
          {!unavailableReason && (
            <button
              type="button"
              class={isOn ? "button small" : "button small primary"}
              onClick={toggle}
            >
              Turn {isOn ? "off" : "on"}
            </button>
          )}
        </div>
        {isOn && (
          <ActionRow icon="bell" onClick={() => action.run(sendTestPush)}>
            Send a test
          </ActionRow>
        )}
      </div>
      <ErrorMessage error={action.error} />
    </>
  );
}

function PageLink({ href, title, detail }: { href: string; title: string; detail: string }): VNode {
  return (
    <a class="line tall" href={href}>
      <span class="two-lines">
        <span>{title}</span>
        <small>{detail}</small>
      </span>
      <Icon name="next" />
    </a>
  );
}

function About(): VNode | null {
  const { value: status } = useLoad(() => getJson<ServerStatus>("/api/v1/status"), []);
  if (!status) return null;
  return (
    <p class="note">
      Signed in as {session.value?.user} · dormouse {status.version} on {status.driver}
      {!status.accelerated && ", emulated"}
    </p>
  );
}

export function Settings(): VNode {
  return (
    <>
      <TopBar title="Settings" back="#/" />
      <div class="page">
        <h2>Notifications</h2>
        <Notifications />
        <h2>Agents</h2>
        <Agents />
        <DesktopList />
        <h2>Tools</h2>
        <Connections />
        <h2>The web, as you</h2>
        <div class="group">
          <PageLink
            href="#/browsers"
            title="Browsers"
            detail="Profiles, and which sites agents may use"
          />
          <PageLink href="#/vault" title="Vault" detail="Logins, cards and addresses" />
        </div>
        <h2>Forges</h2>
        <Forges />
        <h2>Secrets</h2>
        <Secrets />
        <h2>Devices</h2>
        <Devices />
        <h2>In use</h2>
        <Quota />
        <About />
      </div>
    </>
  );
}
