//! A Deployment or a DaemonSet with its pods, and what follows from them.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::kinds::{Rolling, Shape};
use crate::{
    config::text::Text,
    domain::{
        health::{Part, PartState},
        legacy::Trace,
        names::short_hash,
        referee::Standing,
        survey::{Position, Survey},
        upgrade::Move,
        upgrade::attempt::Progress,
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::{Chore, Goal, Observation, Step, container::Slot, image, marks::Marks, owners, place::Place},
    k8s::{error::ApiError, pods, reader::Reader, write::Write},
};

/// Up to this age, a pod that is not ready may simply be starting.
const YOUNG: SignedDuration = SignedDuration::from_mins(5);

/// The plan and its undo.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved {
    container: String,
    previous_image: String,
    image: String,
}

pub struct View<K> {
    object: Arc<K>,
    title: String,
    shape: Shape,
    slot: Slot,
    /// Its own, but for those that have ended or are ending.
    pods: Vec<Arc<Pod>>,
    marks: Marks<Saved>,
    read_at: Timestamp,
}

impl<K: Rolling> View<K> {
    pub async fn read(
        place: Place<'_>,
        container: Option<&Text>,
        repository: Option<&Text>,
        reader: &mut Reader,
    ) -> Result<Result<Self, String>, ApiError> {
        let object = match place.find::<K>(reader).await? {
            Ok(object) => object,
            Err(why) => return Ok(Err(why)),
        };
        let (title, shape) = (place.title(&K::kind(&())), object.shape());
        let mut pods = pods::selected(reader, place.namespace(), &shape.selector).await?;
        pods.retain(|pod| object.owns(pod) && !pods::is_terminating(pod) && !pods::has_ended(pod));
        Ok(Slot::find(shape.template.spec.as_ref(), container, repository, &title).and_then(|slot| {
            let marks = Marks::read(object.meta()).map_err(|problem| format!("{title}: {problem}"))?;
            Ok(Self { object, title, shape, slot, pods, marks, read_at: Timestamp::now() })
        }))
    }

    fn is_stale(&self) -> bool {
        self.shape.observed_generation.is_none() || self.shape.observed_generation < self.object.meta().generation
    }

    /// Admission webhooks rewrite images in pods, so the controller's count of updated ones also settles it.
    fn is_updated(&self, pod: &Pod) -> bool {
        let is_all = !self.is_stale() && self.shape.updated >= self.shape.existing.max(self.shape.desired);
        let is_counted = is_all && usize::try_from(self.shape.updated).is_ok_and(|count| count >= self.pods.len());
        is_counted
            || self.slot.image_of(pod).is_some_and(|found| image::version(found) == image::version(&self.slot.image))
    }

    /// Why it is not at rest, by the rules of `kubectl rollout status` and by its pods.
    fn unrest(&self) -> Option<String> {
        let Shape { desired, updated, available, existing, .. } = self.shape;
        let ready = self.pods.iter().filter(|pod| pods::is_ready(pod)).count();
        let unready = self.pods.iter().find(|pod| !pods::is_ready(pod));
        let why = match unready {
            _ if self.is_stale() => "its controller has not yet seen the latest change".into(),
            _ if desired == 0 => "it should have no pod, so none can prove a version".into(),
            Some(pod) => pods::delay(pod),
            None if updated < desired.max(existing) => {
                format!("{updated} of {} pods are updated", desired.max(existing))
            }
            None if available < desired || usize::try_from(desired).is_ok_and(|desired| ready < desired) => {
                format!("{available} of {desired} pods are available")
            }
            None => return None,
        };
        Some(format!("{}: {why}", self.title))
    }

    /// Its parts, where a pod is ready only once the controller counts it as available, as after `minReadySeconds`.
    fn available_parts(&self) -> Vec<Part> {
        let mut oldest_first: Vec<_> = self.pods.iter().collect();
        oldest_first.sort_by_key(|pod| pods::condition(pod, "Ready").and_then(|it| it.last_transition_time.clone()));
        let mut parts = pods::parts(oldest_first, self.shape.desired);
        let available = usize::try_from(self.shape.available).unwrap_or(0);
        for part in parts.iter_mut().filter(|part| part.is_ready()).skip(available) {
            part.state = PartState::Starting(format!("{} is not available yet", part.name));
        }
        parts
    }

    /// Whether all that keeps it from rest is a minority of young pods that are starting, as after scaling up.
    fn is_only_growing(&self, has_arrived: bool) -> bool {
        let is_young = |pod: &Pod| pod.creation_timestamp().is_some_and(|at| self.read_at.duration_since(at.0) < YOUNG);
        if self.is_stale() || self.shape.updated < self.shape.existing {
            return false;
        }
        // The last pods of a rollout look the same, and have yet to prove the version.
        if has_arrived && (self.marks.unfinished.is_some() || self.pods.iter().all(|pod| is_young(pod))) {
            return false;
        }
        let is_starting = |part: &Part| {
            matches!(part.state, PartState::Starting(_))
                && part.restarts == 0
                && self.pods.iter().any(|pod| pod.metadata.uid.as_ref() == Some(&part.id) && is_young(pod))
        };
        let parts = self.available_parts();
        let unready: Vec<_> = parts.iter().filter(|part| !part.is_ready()).collect();
        unready.len() * 2 < parts.len() && unready.into_iter().all(is_starting)
    }

    fn life(&self) -> String {
        short_hash(&self.pods.iter().map(|pod| pods::life(pod)).collect::<String>())
    }

    fn follow(&self, goal: &Goal<'_>) -> Step {
        let fault = self.pods.iter().filter(|pod| self.is_updated(pod)).find_map(|pod| pods::fault(pod));
        // The controller's time-out lingers from the failure that a rollback or a retry follows.
        let timeout = self.shape.timeout.as_ref().filter(|_| !goal.back && !goal.repair);
        match (self.unrest(), fault, timeout) {
            (Some(why), ..) if self.is_stale() => Step::Stand(Standing::Stale(why)),
            (_, Some(fault), _) => Step::faulty(Reason::PodFaulty, format!("{}: {fault}", self.title)),
            (Some(why), _, Some(said)) => {
                Step::faulty(Reason::ProgressDeadlineExceeded, format!("{why}; its controller says: {said}"))
            }
            (Some(why), ..) => {
                Step::working(self.shape.standstill.map_or(why, |cause| format!("{}: {cause}", self.title)))
            }
            (None, ..) if self.pods.iter().all(|pod| self.is_updated(pod)) => {
                Step::Stand(Standing::Done { proof: self.life() })
            }
            (None, ..) => Step::working(format!("{}: an old pod is left", self.title)),
        }
    }
}

impl<K: Rolling> Observation for View<K> {
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
        let (slot, set_to) = (&self.slot, image::version(&self.slot.image));
        let is_set = slot.is_wanted(&slot.image, to);
        let is_current = |saved: &&Saved| saved.container == slot.name && saved.image == slot.image;
        let unfinished = self.marks.unfinished.as_ref().filter(|mark| is_current(&&mark.saved));
        let recorded = last_move.and_then(|last| Saved::deserialize(&*last.saved).ok());
        let earlier = unfinished
            .map(|mark| &mark.saved)
            .or(recorded.as_ref())
            .filter(is_current)
            .map(|it| it.previous_image.as_str());
        let old_image = self.pods.iter().filter(|pod| !self.is_updated(pod)).find_map(|pod| slot.image_of(pod));
        let previous_image = match unfinished {
            _ if !is_set => &slot.image,
            Some(mark) => &mark.saved.previous_image,
            None => old_image.unwrap_or(&slot.image),
        };
        let created = self.pods.iter().filter(|pod| self.is_updated(pod)).filter_map(|pod| pod.creation_timestamp());
        let since = unfinished.map(|mark| mark.started_at).or_else(|| created.map(|time| time.0).min());
        let position = match old_image {
            _ if !is_set => Position::Elsewhere,
            None => Position::Arrived,
            Some(_) if self.shape.standstill.is_some() => Position::Partway { since },
            Some(_) => Position::Moving { since },
        };
        let failed = self.marks.failed.get(&slot.name);
        let saved = Saved {
            container: slot.name.clone(),
            previous_image: previous_image.into(),
            image: slot.image_for(to, earlier),
        };
        let version_of = |pod: &Arc<Pod>| {
            image::version(slot.image_of(pod).filter(|_| !self.is_updated(pod)).unwrap_or(&slot.image))
        };
        let unrest = if self.is_only_growing(position == Position::Arrived) { None } else { self.unrest() };
        Ok(Survey {
            uid: self.object.uid().unwrap_or_default(),
            running: image::version(old_image.unwrap_or(&slot.image)),
            versions: self.pods.iter().map(version_of).collect(),
            parts: Some(pods::parts(&self.pods, self.shape.desired)),
            set_by: slot.manager(self.object.meta()),
            returns: unfinished.is_some_and(|mark| slot.is_wanted(&mark.saved.previous_image, to))
                || failed.is_some_and(|mark| mark.version == set_to && mark.from == *to),
            blockers: self
                .shape
                .standstill
                .map(|cause| Wait::new(Reason::Invalid, format!("{}: {cause}", self.title)))
                .into_iter()
                .collect(),
            unhealthy: unrest
                .map(|why| Wait::new(if self.is_stale() { Reason::StaleStatus } else { Reason::Unhealthy }, why)),
            failed: failed.cloned(),
            saved: json!(saved),
            set_to,
            ..Survey::plain(position, &image::version(previous_image))
        })
    }

    fn trace(&self) -> Option<Trace> {
        self.marks.trace()
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        let (slot, total) = (&self.slot, self.shape.desired.unsigned_abs());
        let saved: Saved = match goal.plan(self.object.meta().uid.as_deref(), &self.title) {
            Ok(saved) => saved,
            Err(why) => return (Step::gone(why), Progress::default()),
        };
        let (leaving, wanted) =
            if goal.back { (&saved.image, &saved.previous_image) } else { (&saved.previous_image, &saved.image) };
        let step = match goal.landed || self.marks.shows(goal) {
            true if slot.image == *wanted => {
                let done = self.pods.iter().filter(|pod| self.is_updated(pod) && pods::is_ready(pod)).count();
                return (self.follow(goal), Progress { done: u32::try_from(done).unwrap_or(total).min(total), total });
            }
            false if !goal.back || [leaving, wanted].contains(&&slot.image) => {
                let annotations = self.marks.opening(&slot.name, goal, saved.clone());
                let body =
                    json!({"metadata": {"annotations": annotations}, "spec": {"template": slot.template(wanted)}});
                Step::Open(Write::patch(self.object.as_ref(), body, format!("set container {} to {wanted}", slot.name)))
            }
            _ => Step::reverted(slot.manager(self.object.meta()), &format!("the image to {}", slot.image), &self.title),
        };
        (step, Progress { done: 0, total })
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(self.object.meta(), &self.title)
    }

    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Chore> {
        goal.plan::<Saved>(self.object.meta().uid.as_deref(), &self.title).ok()?;
        let (body, description) = self.marks.closing(&self.slot.name, goal, failed)?;
        Some(Chore::Write(Write::patch(self.object.as_ref(), body, description)))
    }
}
