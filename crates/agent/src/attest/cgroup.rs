//! Which container a process is in, by the cgroups that the kernel has it in. Its mounts are never consulted.
//!
//! Whoever is given a cgroup can name the ones below it freely. So the outermost container counts, and a unit above
//! it is reported. The exception is what encloses the agent too: a node that is itself a container, as with kind.

use std::io;

use crate::linux::Process;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Container {
    /// 64 hexadecimal digits.
    pub id: String,
    /// With dashes, if Kubernetes runs the container. A static pod's has none.
    pub pod_uid: Option<String>,
    /// The outermost service or scope above it, such as `user@1000.service`. That unit could have made the name up.
    pub delegate: Option<String>,
}

/// `None` for a process outside any container.
pub fn container_of(process: &Process) -> io::Result<Option<Container>> {
    parse(&process.cgroups()?, &String::from_utf8_lossy(&std::fs::read("/proc/self/cgroup")?))
}

/// Each line's hierarchy and path.
fn memberships(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.split('\n').filter_map(|line| {
        let (number, rest) = line.split_once(':')?;
        Some((number, rest.split_once(':')?.1))
    })
}

pub(crate) fn parse(file: &str, agents_file: &str) -> io::Result<Option<Container>> {
    let mut containers = memberships(file).filter_map(|(hierarchy, path)| {
        let agents = memberships(agents_file).find(|(other, _)| *other == hierarchy);
        in_path(path, agents.map_or("", |(_, path)| path))
    });
    let first = containers.next();
    if containers.any(|other| Some(other) != first) {
        return Err(io::Error::other("its cgroups name different containers"));
    }
    Ok(first)
}

fn in_path(path: &str, agents_path: &str) -> Option<Container> {
    let segments: Vec<_> = path.split('/').collect();
    // crun puts a container's processes one level down.
    let agents: Vec<_> = agents_path.strip_suffix("/container").unwrap_or(agents_path).split('/').collect();
    let shared = segments.iter().zip(&agents).take_while(|(one, other)| one == other).count();
    // The agent's own cgroup may be a container or a unit like any other. Only what lies above it encloses it.
    let enclosing = shared.min(agents.len() - 1);
    let mut delegate = None;
    for (index, segment) in segments.iter().enumerate().skip(enclosing) {
        let parent = index.checked_sub(1).map_or("", |above| segments[above]);
        // The systemd driver's name for a cgroup, where the runtime takes it for a plain directory.
        if let [slice, _runtime, id] = segment.split(':').collect::<Vec<_>>()[..]
            && is_container_id(id)
        {
            let delegate = delegate.filter(|_| segments[..index] != ["", "system.slice", "containerd.service"]);
            return Some(Container { id: id.into(), pod_uid: pod_uid(slice), delegate });
        }
        if let Some(id) = container_id(segment) {
            return Some(Container { id: id.into(), pod_uid: pod_uid(parent), delegate });
        }
        if delegate.is_none() && [".service", ".scope"].iter().any(|kind| segment.ends_with(kind)) {
            delegate = Some((*segment).to_owned());
        }
    }
    None
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_container_id(text: &str) -> bool {
    text.len() == 64 && is_hex(text)
}

/// From `ID`, `RUNTIME-ID` or `RUNTIME-ID.scope`. The monitors of CRI-O and Podman are not in their containers.
fn container_id(segment: &str) -> Option<&str> {
    let name = segment.strip_suffix(".scope").unwrap_or(segment);
    let (runtime, id) = name.rsplit_once('-').unwrap_or(("", name));
    let runtimes = ["", "cri-containerd", "crio", "docker", "libpod", "libpod-payload"];
    (runtimes.contains(&runtime) && is_container_id(id)).then_some(id)
}

/// From `podUID`, or from `kubepods-CLASS-podUID.slice`, where underscores stand for the dashes.
fn pod_uid(segment: &str) -> Option<String> {
    let uid = match segment.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => segment.strip_prefix("pod")?.to_owned(),
    };
    let lengths: Vec<_> = uid.split('-').map(str::len).collect();
    (uid.split('-').all(is_hex) && matches!(lengths[..], [8, 4, 4, 4, 12] | [32])).then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "2c48913c-b29f-11e7-9350-020968147796";

    /// Writes out ID, OTHER, UID and U_ID.
    fn spelled(text: &str) -> String {
        let text = text.replace("U_ID", &POD.replace('-', "_")).replace("UID", POD);
        text.replace("ID", &"a1".repeat(32)).replace("OTHER", &"b2".repeat(32))
    }

    fn found(path: &str, agents: &str) -> Option<Container> {
        parse(&spelled(&format!("0::{path}\n")), &spelled(&format!("0::{agents}\n"))).unwrap()
    }

    fn container(pod_uid: Option<&str>, delegate: Option<&str>) -> Option<Container> {
        Some(Container { id: spelled("ID"), pod_uid: pod_uid.map(Into::into), delegate: delegate.map(Into::into) })
    }

    #[test]
    fn pods_are_found_under_both_drivers_and_from_a_cgroup_namespace() {
        for path in [
            "/kubepods/podUID/ID",
            "/custom/kubepods/besteffort/podUID/ID",
            "/kubepods/burstable/podUID/crio-ID",
            "/kubepods.slice/kubepods-podU_ID.slice/docker-ID.scope",
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice/cri-containerd-ID.scope",
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice/crio-ID.scope/container",
            "/system.slice/containerd.service/kubepods-besteffort-podU_ID.slice:cri-containerd:ID",
            "/../../kubepods-besteffort-podU_ID.slice/cri-containerd-ID.scope",
            "/../../podUID/ID",
        ] {
            for agents in ["/", "/system.slice/bonafide-agent.service", "/kubepods/podUID/OTHER", path] {
                assert_eq!(found(path, agents), container(Some(POD), None), "{path} from {agents}");
            }
        }
        let hash = "f".repeat(32);
        assert_eq!(found(&format!("/kubepods/pod{hash}/ID"), "/"), container(Some(&hash), None));
    }

    #[test]
    fn docker_and_podman_are_found_and_other_processes_are_not() {
        for path in ["/docker/ID", "/system.slice/docker-ID.scope", "/machine.slice/libpod-ID.scope/container"] {
            assert_eq!(found(path, "/"), container(None, None), "{path}");
        }
        let rootless = "/user.slice/user-7.slice/user@7.service/user.slice/libpod-ID.scope";
        assert_eq!(found(rootless, "/"), container(None, Some("user@7.service")));
        for path in ["/", "/init.scope", "/kubepods/podUID", "/kubepods/podUID/crio-conmon-ID.scope", "/docker/IDa"] {
            assert_eq!(found(path, "/"), None, "{path}");
        }
    }

    #[test]
    fn a_node_in_a_container_is_looked_through_only_from_inside() {
        let node = "/system.slice/docker-OTHER.scope";
        let path = format!("{node}/kubelet.slice/kubelet-kubepods-podU_ID.slice/cri-containerd-ID.scope");
        assert_eq!(found(&path, &format!("{node}/system.slice/agent.service")), container(Some(POD), None));
        assert_eq!(found(&path, "/system.slice/agent.service"), found(node, "/"));
    }

    #[test]
    fn a_child_cgroup_named_after_another_container_gains_nothing() {
        assert_eq!(found("/kubepods/podUID/ID/OTHER", "/"), container(Some(POD), None));
        assert_eq!(found("/docker/ID/kubepods/podUID/OTHER", "/"), container(None, None));
        let forged = found("/user.slice/user@7.service/kubepods/podUID/ID", "/user.slice/user@0.service/agent");
        assert_eq!(forged, container(Some(POD), Some("user@7.service")));
    }

    #[test]
    fn version_1_hierarchies_must_agree() {
        let file =
            |last| spelled(&format!("3:rdma:/\n2:cpu,cpuacct:/docker/ID\n1:name=systemd:/docker/{last}\n0::/\n"));
        assert_eq!(parse(&file("ID"), "").unwrap(), container(None, None));
        assert!(parse(&file("OTHER"), "").is_err());
    }

    #[test]
    fn nothing_below_a_container_changes_the_answer() {
        let pieces = ["/", "/", ":", "-", "é", "pod", "UID", "OTHER", ".slice", ".scope", ".service", "..", "crio"];
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..2000 {
            let noise: String = (0..rng.usize(..12)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert_eq!(found(&format!("/kubepods/podUID/ID/{noise}"), "/"), container(Some(POD), None));
            assert!(found(&noise, &noise).is_none_or(|one| is_container_id(&one.id)));
        }
    }
}
