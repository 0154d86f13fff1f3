import type { VNode } from "preact";
import { get } from "../api/http";
import { Desktops } from "../desktop/links";
import { Forges } from "../repository/Forges";
import { obstacle, pushIsOn, testPush, turnPushOff, turnPushOn } from "../state/push";
import { session } from "../state/session";
import { Connections } from "../tools/Connections";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Bar, Problem } from "../ui/components";
import { Agents } from "./Agents";
import { Devices } from "./Devices";
import { Quota } from "./Quota";
import { Secrets } from "./Secrets";

function Notifications(): VNode {
  const [action, why, isOn] = [useAction(), obstacle(), pushIsOn.value];
  return (
    <>
      <div class="group">
        <div class="line tall">
          <span class="two-lines">
            <span>{isOn ? "On" : "Off"} for this device</span>
            <small>{why ?? "When a turn finishes, fails or needs you"}</small>
          </span>
          {!why && (
            <button
              type="button"
              class={isOn ? "button small" : "button small primary"}
              onClick={() => action.run(isOn ? turnPushOff : turnPushOn)}
            >
              Turn {isOn ? "off" : "on"}
            </button>
          )}
        </div>
        {isOn && (
          <button type="button" class="line action" onClick={() => action.run(testPush)}>
            <Icon name="bell" />
            Send a test
          </button>
        )}
      </div>
      <Problem error={action.error} />
    </>
  );
}

export function Settings(): VNode {
  const status = useLoad(
    () => get<{ version: string; driver: string; accelerated: boolean }>("/api/v1/status"),
    [],
  ).value;
  return (
    <>
      <Bar title="Settings" back="#/" />
      <div class="page">
        <h2>Notifications</h2>
        <Notifications />
        <h2>Agents</h2>
        <Agents />
        <Desktops />
        <h2>Tools</h2>
        <Connections />
        <h2>The web, as you</h2>
        <div class="group">
          <a class="line tall" href="#/browsers">
            <span class="two-lines">
              <span>Browsers</span>
              <small>Profiles, and which sites agents may use</small>
            </span>
            <Icon name="next" />
          </a>
          <a class="line tall" href="#/vault">
            <span class="two-lines">
              <span>Vault</span>
              <small>Logins, cards and addresses</small>
            </span>
            <Icon name="next" />
          </a>
        </div>
        <h2>Forges</h2>
        <Forges />
        <h2>Secrets</h2>
        <Secrets />
        <h2>Devices</h2>
        <Devices />
        <h2>In use</h2>
        <Quota />
        {status && (
          <p class="note">
            Signed in as {session.value?.user} · dormouse {status.version} on {status.driver}
            {!status.accelerated && ", emulated"}
          </p>
        )}
      </div>
    </>
  );
}
