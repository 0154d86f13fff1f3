//! The real `gh`, against a scripted GitHub API. Gitea serves the Git side.

use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{connected_host, start_chat};
use crate::support::forge::{Forge, has_forge};
use crate::support::host::Ran;
use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::{Host, assert_has, scenario};

const PULL_REQUEST: &str = "https://github.com/ada/app/pull/7";

/// Returns the data for each GraphQL query that these commands make.
fn graphql_data(query: &str) -> Value {
    let repository = json!({
        "id": "R_1",
        "name": "app",
        "owner": {"login": "ada"},
        "viewerPermission": "ADMIN",
        "defaultBranchRef": {"name": "main"},
    });
    let pull =
        json!({"id": "PR_1", "number": 7, "url": PULL_REQUEST, "title": "Fix", "state": "OPEN"});

    if query.contains("createPullRequest") {
        json!({"createPullRequest": {"pullRequest": {"id": "PR_1", "url": PULL_REQUEST}}})
    } else if query.contains("pullRequests(") {
        json!({"repository": {"pullRequests": {"nodes": []}}})
    } else if query.contains("pullRequest(") {
        json!({"repository": {"pullRequest": pull}})
    } else if query.contains("issues(") {
        json!({"repository": {"hasIssuesEnabled": true, "issues": {"nodes": []}}})
    } else if query.contains("repo_000") {
        json!({"viewer": {"login": "ada"}, "repo_000": repository})
    } else {
        json!({"repository": repository})
    }
}

fn answer_as_github(request: &ReceivedRequest) -> Response {
    let body = match request.path.as_str() {
        "/user" => json!({"id": 1, "login": "ada", "name": null, "email": null}),
        "/repos/ada/app" => json!({
            "full_name": "ada/app",
            "default_branch": "main",
            "private": true,
            "node_id": "R_1",
        }),
        "/repos/ada/app/pulls" => json!([]),
        _ => json!({"data": graphql_data(&request.body)}),
    };
    axum::Json(body).into_response()
}

/// A chat that has pushed a commit to a repository on GitHub.
struct OnGitHub {
    host: Host,
    api: Origin,
    forge: Forge,
    sandbox: String,
    /// The address of that commit's author.
    email: String,
}

impl OnGitHub {
    fn start() -> Self {
        let forge = Forge::start();
        let api = Origin::start(answer_as_github);
        let api_host = format!("'api.github.com' = '{}'\n", api.url);
        let host = connected_host(&forge, "github.com", &api_host);
        let script = "git commit -qm fix --allow-empty && git push -q 2>/dev/null && \
                      git log -1 --format=%ae";
        let (chat, email) = start_chat(&host, script);
        Self {
            sandbox: chat.sandbox,
            host,
            api,
            forge,
            email,
        }
    }

    /// Runs `gh` in the clone, with arguments that a shell splits.
    fn gh(&self, arguments: &str) -> Ran {
        let exec = ["exec", "-w", "/home/user/app", &self.sandbox];
        let script = format!("gh {arguments}");
        self.host
            .run(&[exec, ["--", "bash", "-c", &script]].concat())
    }

    /// Counts the requests that have reached the API, apart from the server's own.
    fn count_guests_requests(&self) -> usize {
        let is_own = |request: &ReceivedRequest| request.headers.contains("user-agent: dormouse/");
        let requests = self.api.requests();
        requests.iter().filter(|request| !is_own(request)).count()
    }
}

scenario!(a_chat_with_gh if has_forge: OnGitHub::start =>
    commits_with_githubs_private_address,
    opens_a_pull_request,
    sends_the_real_token_for_that,
    reads_its_repository,
    reads_it_on_a_terminal,
    does_no_more,
);

fn commits_with_githubs_private_address(github: &OnGitHub) {
    assert_eq!(github.email, "1+ada@users.noreply.github.com");
}

fn opens_a_pull_request(github: &OnGitHub) {
    let url = github.gh("pr create --title Fix --body Because").ok();
    assert_eq!(url, PULL_REQUEST);
}

fn sends_the_real_token_for_that(github: &OnGitHub) {
    let requests = github.api.requests();
    let creation = requests
        .iter()
        .find(|request| request.body.contains("createPullRequest"))
        .unwrap();
    assert_has(&creation.headers, &github.forge.token);
}

fn reads_its_repository(github: &OnGitHub) {
    assert_has(&github.gh("pr view 7").ok(), "Fix");
    github.gh("pr list").ok();
    github.gh("issue list").ok();
}

/// On a terminal `gh` asks about forks first.
fn reads_it_on_a_terminal(github: &OnGitHub) {
    let exec = "exec --tty -w /home/user/app -e GH_PAGER=cat";
    let command = format!("{exec} {} -- gh pr list", github.sandbox);
    github.host.cli(&command).ok();
}

fn does_no_more(github: &OnGitHub) {
    let merge =
        r#"mutation { mergePullRequest(input: {pullRequestId: "PR_1"}) { clientMutationId } }"#;
    let merge_by_graphql = format!("api graphql -f query='{merge}'");
    let before = github.count_guests_requests();
    for arguments in [
        "pr list --repo ada/other",
        "api user/repos",
        "api -X PUT repos/ada/app/pulls/7/merge",
        &merge_by_graphql,
        "api graphql -f query='{ viewer { repositories(first: 9) { nodes { name } } } }'",
    ] {
        github.gh(arguments).fails("403");
    }
    assert_eq!(github.count_guests_requests(), before);
}
