//! GitHub's GraphQL, on which most of `gh` runs. From any object there are paths to all that a token can see, so a query
//! may follow only edges that are known to stay in the repository.

use async_graphql_parser::types::{
    ExecutableDocument, Field, OperationType, Selection, SelectionSet,
};
use serde_json::{Map, Value};

use super::{only_keys, source_branch};
use crate::quoted;

/// The parser recurses at each.
const MAX_BRACKETS: usize = 200;
const MAX_SELECTIONS: usize = 2000;
const MAX_DEPTH: usize = 32;

/// Edges that lead to more of the same repository.
const INWARD: &str = "authors autoMergeRequest baseRef branchProtectionRule checkRunCountsByState checkSuite comments \
    commit commits contexts defaultBranchRef edges files issue issueOrPullRequest issues issueTemplates labels \
    latestReviews mergeCommit milestone node nodes pageInfo potentialMergeCommit pullRequest pullRequests \
    pullRequestTemplates reactionGroups ref reviewRequests reviews reviewThreads statusCheckRollup \
    statusContextCountsByState target workflow workflowRun";
/// Edges that lead to people, projects and other repositories.
const OUTWARD: &str = "assignedActors assignees author enabledBy headRepository headRepositoryOwner mergedBy owner parent \
    projectCards projectItems requestedReviewer user users";
/// All that may be asked of those: enough to name them.
const NAMES: &str = "__typename allowSquashMerge column databaseId defaultBranchRef description endCursor fieldValueByName \
    hasIssuesEnabled hasNextPage hasWikiEnabled id isPrivate login mergeCommitAllowed name nameWithOwner nodes optionId \
    organization owner pageInfo project rebaseMergeAllowed slug squashMergeAllowed title totalCount viewerPermission";

#[derive(Clone, Copy)]
enum Zone {
    Query,
    Mutation,
    Inside,
    Outside,
    Schema,
}

struct Walk<'a> {
    repository: &'a str,
    id: &'a str,
    document: &'a ExecutableDocument,
    variables: &'a Value,
    seen: usize,
    sources: Vec<String>,
}

/// Returns the branches that it opens pull requests from. `id` is the repository's. The error completes "not for …".
pub fn check(repository: &str, id: &str, body: &Map<String, Value>) -> Result<Vec<String>, String> {
    only_keys(body, &["query", "variables", "operationName"])?;
    let text = body
        .get("query")
        .and_then(Value::as_str)
        .unwrap_or_default();
    // Comments and escapes are where parsers come to differ.
    if text.contains(['#', '\\'])
        || text.contains(r#"""""#)
        || text.matches(['{', '[', '(']).count() > MAX_BRACKETS
    {
        return Err(format!(
            "a query with comments, escapes, block strings or over {MAX_BRACKETS} brackets"
        ));
    }
    let document =
        async_graphql_parser::parse_query(text).map_err(|_| "a query that is not GraphQL")?;
    let variables = body.get("variables").unwrap_or(&Value::Null);
    let mut walk = Walk {
        repository,
        id,
        document: &document,
        variables,
        seen: 0,
        sources: Vec::new(),
    };
    document
        .operations
        .iter()
        .try_for_each(|(_, operation)| match operation.node.ty {
            OperationType::Query => {
                walk.through(&operation.node.selection_set.node, Zone::Query, 0)
            }
            OperationType::Mutation => {
                walk.through(&operation.node.selection_set.node, Zone::Mutation, 0)
            }
            OperationType::Subscription => Err("subscriptions".into()),
        })?;
    Ok(walk.sources)
}

impl Walk<'_> {
    fn through(
        &mut self,
        selections: &SelectionSet,
        zone: Zone,
        depth: usize,
    ) -> Result<(), String> {
        for selection in &selections.items {
            self.seen += 1;
            if self.seen > MAX_SELECTIONS || depth > MAX_DEPTH {
                return Err(format!(
                    "a query of over {MAX_SELECTIONS} fields or {MAX_DEPTH} levels"
                ));
            }
            let (inner, zone) = match &selection.node {
                Selection::Field(field) => {
                    (&field.node.selection_set, self.enter(&field.node, zone)?)
                }
                Selection::InlineFragment(fragment) => (&fragment.node.selection_set, zone),
                Selection::FragmentSpread(spread) => {
                    let fragment = self.document.fragments.get(&spread.node.fragment_name.node);
                    (
                        &fragment
                            .ok_or("a query with a missing fragment")?
                            .node
                            .selection_set,
                        zone,
                    )
                }
            };
            self.through(&inner.node, zone, depth + 1)?;
        }
        Ok(())
    }

    /// Where the field leads.
    fn enter(&mut self, field: &Field, zone: Zone) -> Result<Zone, String> {
        let name = field.name.node.as_str();
        let is_in = |list: &str| list.split_whitespace().any(|listed| listed == name);
        match (zone, name) {
            (Zone::Query, "repository") => {
                let [owner, name] = ["owner", "name"].map(|name| self.argument(field, name));
                let named = format!(
                    "{}/{}",
                    owner.as_str().unwrap_or_default(),
                    name.as_str().unwrap_or_default()
                );
                named
                    .eq_ignore_ascii_case(self.repository)
                    .then_some(Zone::Inside)
                    .ok_or_else(|| quoted(&named))
            }
            (Zone::Query, "viewer") => Ok(Zone::Outside),
            (Zone::Query, "__type") | (Zone::Schema, _) => Ok(Zone::Schema),
            (Zone::Mutation, "createPullRequest") => {
                let source = self.check_pull_request(field)?;
                self.sources.push(source);
                Ok(Zone::Inside)
            }
            (Zone::Inside, _) if is_in(OUTWARD) => Ok(Zone::Outside),
            (Zone::Inside, _) if is_in(INWARD) => Ok(Zone::Inside),
            (Zone::Inside, _)
                if field.selection_set.node.items.is_empty() && name != "tempCloneToken" =>
            {
                Ok(zone)
            }
            (Zone::Outside, _) if is_in(NAMES) => Ok(zone),
            _ => Err(format!("the GraphQL field {}", quoted(name))),
        }
    }

    /// Null unless it is given exactly once, and every variable in it has a value in the request.
    fn argument(&self, field: &Field, name: &str) -> Value {
        let given: Vec<_> = field
            .arguments
            .iter()
            .filter(|(given, _)| given.node == name)
            .collect();
        let [(_, value)] = given[..] else {
            return Value::Null;
        };
        let value = value.node.clone().into_const_with(|variable| {
            self.variables
                .get(variable.as_str())
                .and_then(|value| value.clone().try_into().ok())
                .ok_or(())
        });
        value
            .ok()
            .and_then(|value| value.into_json().ok())
            .unwrap_or_default()
    }

    /// Returns the branch that it is from.
    fn check_pull_request(&self, field: &Field) -> Result<String, String> {
        // Written in place, an object could have a field twice.
        let is_variable = field
            .arguments
            .iter()
            .all(|(_, value)| value.node.to_string().starts_with('$'));
        let (Value::Object(input), true) = (self.argument(field, "input"), is_variable) else {
            return Err("a pull request whose input is no variable".into());
        };
        only_keys(
            &input,
            &[
                "repositoryId",
                "baseRefName",
                "headRefName",
                "title",
                "body",
                "draft",
                "maintainerCanModify",
            ],
        )?;
        if input.get("repositoryId").and_then(Value::as_str) != Some(self.id) {
            return Err("a pull request in another repository".into());
        }
        source_branch(self.repository, input.get("headRefName"))
    }
}
