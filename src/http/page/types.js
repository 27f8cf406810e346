// The parts of the API's JSON that the page reads. Only the type checker loads this file.

/**
 * @typedef {{reason: string, message: string}} Wait
 * @typedef {{by: string, at: string, reason: string | null}} Note
 * @typedef {Wait & {type: string, status: string, lastTransitionTime: string}} Condition
 * @typedef {Wait & {name: string, phase: string, needsApproval: boolean, soakRemainingSeconds: number} & Approvals} Wave
 * @typedef {{approvals?: {by: string}[], approvalsMissing?: number, approverGroups?: string[]}} Approvals
 * @typedef {{name: string, role: "viewer" | "operator", kind: string, grants: string[]}} Identity
 */

/**
 * @typedef {object} Status
 * @property {Cluster[]} clusters
 * @property {Rollout[]} rollouts
 * @property {string | null} fleetError
 * @property {Note | null} paused
 * @property {string | null} [next]
 */

/**
 * @typedef {object} Cluster
 * @property {string} name
 * @property {Record<string, string>} labels
 * @property {boolean} reachable
 * @property {string} message
 * @property {string | null} kubernetesVersion
 * @property {{name: string, conditions: Condition[]}[]} components
 */

/**
 * @typedef {object} Rollout
 * @property {string} name
 * @property {number} run
 * @property {string} version
 * @property {string} driver
 * @property {boolean} reversible
 * @property {string} phase
 * @property {string} reason
 * @property {string} message
 * @property {string | null} exempt
 * @property {string[]} pinnedImages
 * @property {Follow[]} [follow]
 * @property {Wave[]} waves
 * @property {Upgrade[]} upgrades
 */

/**
 * @typedef {object} Follow
 * @property {string} selector
 * @property {string} source
 * @property {string} range
 * @property {string | null} next
 * @property {string} message
 * @property {{version: string, reason: string}[]} passedOver
 * @property {string | null} lastRead
 * @property {string | null} error
 */

/**
 * @typedef {{clusters: ClusterInventory[], refreshing: boolean, warnings: string[]}} Inventory
 * @typedef {{kind: string, namespace: string, name: string, software: string, version: string}} ComponentVersion
 * @typedef {ComponentVersion & {lagsBehind?: string, images?: string[], status?: string}} InventoryComponent
 */

/**
 * @typedef {object} ClusterInventory
 * @property {string} name
 * @property {Record<string, string>} labels
 * @property {boolean} reachable
 * @property {string} message
 * @property {string | null} lastSeen
 * @property {string | null} kubernetes
 * @property {string} distribution
 * @property {string | null} distributionVersion
 * @property {Record<string, number>} kubelets
 * @property {string | null} endOfLife
 * @property {string | null} endOfLifeKnownOn
 * @property {InventoryComponent[]} components
 * @property {{kind: string, message: string}[]} unread
 */

/**
 * @typedef {object} Upgrade
 * @property {string} cluster
 * @property {string} target
 * @property {number} run
 * @property {string} wave
 * @property {string} phase
 * @property {string} reason
 * @property {string} message
 * @property {Wait[]} blockers
 * @property {string} from
 * @property {string} to
 * @property {string | null} running
 * @property {string[]} path
 * @property {string} stream
 * @property {{done: number, total: number} | null} progress
 * @property {string | null} step
 * @property {string | null} held
 * @property {string | null} state
 * @property {{since: string, message: string} | null} incident
 * @property {boolean} excused
 * @property {boolean} countsAsFailure
 * @property {string[]} warnings
 * @property {string[] | null} alerts
 * @property {string | null} startedAt
 * @property {string | null} completedAt
 * @property {string | null} expectedStart
 * @property {string | null} expectedEnd
 */

/**
 * @typedef {object} Attempt
 * @property {string} id
 * @property {string} rollout
 * @property {string} cluster
 * @property {string} target
 * @property {string} from
 * @property {string} to
 * @property {"succeeded" | "failed" | "rolled_back" | "rollback_failed" | null} result
 * @property {string} message
 * @property {string} startedAt
 * @property {string | null} completedAt
 */

/**
 * @typedef {Wait & {seq: number, at: string, kind: string, rollout: string | null, cluster: string | null}} FleetEvent
 * @typedef {{events: FleetEvent[], next: number | null}} EventPage
 * @typedef {Attempt & {undo: string | null, noUndo: string | null}} ClusterChange
 * @typedef {{start: string, end: string}} Span
 * @typedef {Span & {name: string, streams: string[]}} Freeze
 * @typedef {{rollout: string, clusters: string[], windows: string[] | null, freezes: string[]}} Scope
 * @typedef {{windows: {name: string, streams: string[], spans: Span[]}[], freezes: Freeze[], scopes: Scope[]}} Calendar
 */

export {};
