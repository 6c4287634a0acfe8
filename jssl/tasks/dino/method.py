"""DINOv3 (Siméoni et al., 2025, arXiv:2508.10104): the teacher, the student, the terms of the loss, and the average.

    L = L_DINO + L_iBOT + 0.1 · L_KoLeo  (section 3.2),  plus w · L_Gram when anchoring (section 4.2)

The state holds `params.student`, and `aux.student.teacher`, its moving average. `aux.student.gram_teacher` is an older
copy of that, and a distillation's teacher is `aux.frozen_teacher`. A term's own parameters and state go by its name,
in `params.student` and `aux.student`. Several students have their own names in place of `student`.

A micro-steps, G groups of B images, V views, C = 2B global crops in a group (view by view), P patches, M of a group's
patches masked, D width, E bottleneck size.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jssl import data, optim
from jssl.api import LossTerm, StudentPass, TeacherPass, WholeBatch
from jssl.losses import dino, prototypes
from jssl.losses.koleo import feature_spread, koleo
from jssl.models import head
from jssl.models.views import View, pick
from jssl.schedules import Schedule
from jssl.sharding import AXES
from jssl.task import Clock, Feed, Group, Losses, Metrics, Objective, Params, Update, metric_prefix
from jssl.tasks.dino import recipe
from jssl.tasks.dino.config import FROZEN, DinoConfig
from jssl.tasks.dino.distillation import FrozenTeacher
from jssl.tasks.dino.gram import gram_terms
from jssl.tasks.dino.network import Network
from jssl.trees import Tree

Term = tuple[jax.Array, Metrics]


class Phase(NamedTuple):
    variant: Hashable  # The feed's.
    with_gram: bool


class Student(NamedTuple):
    config: DinoConfig  # Of a run that trains this student alone.
    network: Network
    schedules: dict[str, Schedule]
    terms: dict[str, LossTerm]

    def active_terms(self, clock: Clock) -> dict[str, LossTerm]:
        return {name: term for name, term in self.terms.items() if name != "gram" or clock.phase.with_gram}


def objective(students: Mapping[str, Student], frozen: FrozenTeacher | None, feed: Feed) -> Objective:
    def init(key: jax.Array) -> tuple[Params, Tree]:
        made = {name: _initial_state(student, key) for name, student in students.items()}  # Each as it would alone.
        aux = {FROZEN: frozen.network.init(jax.random.fold_in(key, 1 << 16))} if frozen else {}
        return {name: x[0] for name, x in made.items()}, aux | {name: x[1] for name, x in made.items()}

    def teacher_pass(aux: Tree, batch_AG: Group, clock: Clock) -> tuple[Tree, Tree]:
        """Without gradients, once for all students. Terms keep their targets, and find statistics over all of them."""
        first = next(iter(students))
        network, weights = (frozen.network, aux[FROZEN]) if frozen else (students[first].network, aux[first]["teacher"])
        terms = {(unit, name): x for unit, own in students.items() for name, x in own.active_terms(clock).items()}

        def of_micro_batch(batch_G: Group) -> Tree:
            crops = jax.vmap(feed.on_device)(batch_G)
            picks = {term._picks for term in terms.values() if term._picks}
            needs_all = len(picks) != 1 or any(term._all_patches and term.targets for term in terms.values())
            if frozen and frozen.is_resampled(crops):
                needs_all, features = True, frozen.features(weights, crops)
            else:
                images = frozen.adapt(crops["global_crops"]) if frozen else crops["global_crops"]
                (features,) = network.features(
                    weights, [View(images, picks_GM=None if needs_all else picks.pop()(crops))]
                )
            teacher = TeacherPass(
                crops=crops,
                features=features,
                _head=functools.partial(network.bottleneck, weights),
                _pick=lambda index_GM: pick(features.patches, index_GM) if needs_all else features.patches,
            )
            once = functools.cache(lambda targets: targets(teacher))
            return {key: once(term.targets) for key, term in terms.items() if term.targets}

        targets_A, found = jax.lax.map(of_micro_batch, batch_AG) if any(x.targets for x in terms.values()) else {}, {}
        for key, term in terms.items():
            if term.statistics and (term.targets, term.statistics) not in found:
                targets = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), targets_A.get(key))
                batch = WholeBatch(targets=targets, step=clock.step, _weights=weights)
                found[term.targets, term.statistics] = term.statistics(batch)
        return {key: found[x.targets, x.statistics] for key, x in terms.items() if x.statistics}, targets_A

    def student_pass(params: Params, aux: Tree, batch_G: Group, kept: Any, keys_G: jax.Array, clock: Clock) -> Losses:
        with jax.named_scope("augment"):
            crops = jax.vmap(feed.on_device)(batch_G)
        (statistics, targets), totals, metrics, for_updates = kept, {}, Metrics(), dict[Hashable, Tree]()
        for unit, student in students.items():
            seen, totals[unit] = _forward(student, params[unit], aux[unit], crops, keys_G, clock), jnp.float32(0)
            for name, term in student.active_terms(clock).items():
                own = {"params": params[unit].get(name), "state": aux[unit].get(name)}
                own |= {"targets": targets.get((unit, name)), "statistics": statistics.get((unit, name))}
                own["keys"] = jax.vmap(functools.partial(_key_for, term=name))(keys_G)
                with jax.named_scope("gram" if name == "gram" else "losses"):
                    value, logged = term.loss(dataclasses.replace(seen, **own))
                totals[unit] += (term.weight(clock.step) if callable(term.weight) else term.weight) * value
                metrics |= {metric_prefix(unit, students) + key: x for key, x in logged.items()}
                for_updates |= {(unit, name): own["statistics"]} if term.update else {}
            if "dino" not in student.terms:  # Which logs the teacher's.
                spread_G = feature_spread(jax.lax.stop_gradient(seen.global_features.cls))
                metrics[metric_prefix(unit, students) + "feature_spread"] = spread_G.mean()
        return Losses(totals, metrics, for_updates)

    def after_update(params: Params, aux: Tree, update: Update, clock: Clock) -> Tree:
        aux = dict(aux)
        for unit, student in students.items():
            own, applied, momentum = dict(aux[unit]), update.applied[unit], student.schedules["mom"](clock.step)
            trained = {name: params[unit][name] for name in own["teacher"]}
            own["teacher"] = optim.moving_average(own["teacher"], trained, momentum, applied)
            for name, term in student.terms.items():
                if term.update:
                    own[name] = optax.tree.where(
                        applied, term.update(own[name], update.statistics[unit, name]), own[name]
                    )
            aux[unit] = _refresh_gram_teacher(student, own, clock.step + 1)
        return aux

    return Objective(
        init=init,
        optimizer=lambda unit, params: recipe.make_optimizer(students[unit].config, params),
        targets=teacher_pass,
        loss=student_pass,
        after_update=after_update,
        at_first_step=lambda aux: aux | {unit: _refresh_gram_teacher(x, aux[unit], 0) for unit, x in students.items()},
        scheduled=lambda clock: {
            metric_prefix(unit, students) + name: schedule(clock.step)
            for unit, student in students.items()
            for name, schedule in student.schedules.items()
        },
    )


def _initial_state(student: Student, key: jax.Array) -> tuple[Tree, Tree]:
    network, terms = student.network.init(key), student.terms.items()
    own = {"teacher": network} | {name: term.state for name, term in terms if term.state is not None}
    if student.config.gram.has_own_teacher:
        own["gram_teacher"] = {"backbone": network["backbone"]}
    return network | {name: term.init(_key_for(key, name)) for name, term in terms if term.init}, own


def _key_for(key: jax.Array, term: str) -> jax.Array:
    """By name, so that adding a term changes no other draw."""
    return jax.random.fold_in(key, zlib.crc32(term.encode()) | 1 << 30)


def _forward(student: Student, params: Tree, own: Tree, crops: Group, keys_G: jax.Array, clock: Clock) -> StudentPass:
    network, global_crops, local_crops = student.network, crops["global_crops"], crops["local_crops"]
    global_keys, local_keys = jax.vmap(jax.random.split, out_axes=1)(keys_G)
    # A distilled student sees everything. The masks still choose the patches of the iBOT term.
    masks = None if student.config.distillation.enabled else crops["masks"]
    needs_all = any(term._all_patches for term in student.terms.values())
    picks = None if needs_all else jnp.zeros((len(local_crops), 0), int)
    views = [View(global_crops, masks, network.backbone.draw(global_keys, global_crops.shape[1]))]
    if count := local_crops.shape[1]:
        views.append(View(local_crops, None, network.backbone.draw(local_keys, count), is_local=True, picks_GM=picks))
    with jax.named_scope("student"):
        global_features, *others = network.features(params, views)
    local_features = others[0] if others else jax.tree.map(lambda x: x[:, :0], global_features)
    return StudentPass(
        crops=crops,
        global_features=global_features,
        local_features=local_features,
        keys=keys_G,
        step=clock.step,
        _head=functools.partial(network.bottleneck, params),
        _weights=params | own,
    )


def _refresh_gram_teacher(student: Student, own: Tree, steps_done: jax.Array | int) -> Tree:
    if "gram_teacher" not in own:
        return own
    due, average = recipe.gram_copy_due(student.config.gram, steps_done), {"backbone": own["teacher"]["backbone"]}
    return own | {"gram_teacher": optax.tree.where(due, average, own["gram_teacher"])}


def paper_terms(
    config: DinoConfig, network: Network, schedules: Mapping[str, Schedule], n_devices: int
) -> dict[str, LossTerm]:
    chunk, temperature = network.backbone.compute.chunk_logits, schedules["teacher_temp"]
    masks = data.MaskConfig(**{key: getattr(config.ibot, key) for key in vars(data.MaskConfig())})
    term = functools.partial(LossTerm, _all_patches=False)
    terms = {
        "dino": term(
            targets=_cls_targets,
            statistics=_sinkhorn("dino_head", temperature, chunk),
            loss=functools.partial(_dino, config, schedules["dino_local_loss_weight"], chunk),
        ),
        "koleo": term(
            loss=functools.partial(_koleo, config, recipe.koleo_set_size(config, n_devices)),
            weight=2 * config.dino.koleo_loss_weight,  # The reference sums over the two global views.
        ),
        "ibot": term(
            targets=_patch_targets(masks)[0],
            _picks=_patch_targets(masks)[1],
            statistics=_sinkhorn("ibot_head", temperature, chunk),
            loss=functools.partial(_ibot, chunk),
            weight=config.ibot.loss_weight,
        ),
    }
    # Beside the heads, KoLeo costs next to nothing, and is logged even at a weight of 0.
    is_used = {"dino": config.dino.loss_weight, "ibot": config.ibot.loss_weight}
    terms = {
        name: x for name, x in terms.items() if is_used.get(name, config.dino.koleo_loss_weight or config.has_heads)
    }
    if config.gram.use_loss:
        terms["gram"] = LossTerm(
            targets=_all_patches if config.gram.ema_teacher else None,
            loss=functools.partial(_gram, config, network),
            weight=schedules["gram_loss_weight"],
            _all_patches=config.gram.ema_teacher,
        )
    return terms


@functools.cache  # Students whose terms have the same functions share their results.
def _sinkhorn(name: str, temperature: Schedule, chunk: int) -> Callable[[WholeBatch], prototypes.Teacher | None]:
    """Sinkhorn-Knopp over the whole batch in place of centring, as in SwAV (Caron et al., 2020, section 3.1)."""

    def statistics(batch: WholeBatch) -> prototypes.Teacher | None:
        z_GRE, valid_GR = batch.targets["z"], batch.targets["weight"] > 0
        if not z_GRE.size:  # No patch is ever masked.
            return None
        rows, weights = jax.lax.collapse(z_GRE, 0, 2), head.prototypes(batch._weights[name])
        with jax.named_scope("sinkhorn"):
            return prototypes.sinkhorn(rows, valid_GR.ravel(), weights, temperature(batch.step), AXES, chunk)

    return statistics


def _cls_targets(teacher: TeacherPass) -> Tree:
    cls_GCD = teacher.features.cls
    z_GCE = teacher._head("dino_head", cls_GCD)
    return {"z": z_GCE, "weight": jnp.ones(cls_GCD.shape[:2]), "spread": feature_spread(cls_GCD)}


def _dino(config: DinoConfig, local_weight: Schedule, chunk: int, student: StudentPass) -> Term:
    """Each view's CLS token predicts the teacher's for each global view (Caron et al., 2021, equation 3)."""
    cls_GCD, teacher, size = student.global_features.cls, student.statistics, config.train.group_size
    z = student._head("dino_head", jnp.concatenate([cls_GCD, student.local_features.cls], 1))
    weights = head.prototypes(student._weights["dino_head"])
    pairs = prototypes.cross_entropy(_by_image(z, size), weights, _by_image(student.targets["z"], size), teacher, chunk)
    of_global = dino.global_term(pairs[:, :2], config.dino.global_ignore_diagonal)
    of_local = pairs[:, 2:].mean() if config.crops.local_crops_number else jnp.float32(0)
    n_global, n_local = 2 if config.dino.global_ignore_diagonal else 4, 2 * config.crops.local_crops_number
    share = config.dino.loss_weight / (n_global + n_local)
    entropy = prototypes.entropy(jax.lax.collapse(student.targets["z"], 0, 2), teacher, chunk)
    # A student's masks and dropped paths can hide a collapse, but a frozen teacher would never show one.
    spread_G = (
        feature_spread(jax.lax.stop_gradient(cls_GCD)) if config.distillation.enabled else student.targets["spread"]
    )
    return share * n_global * of_global + share * n_local * local_weight(student.step) * of_local, {
        "dino_global_crops_loss": of_global,
        **({"dino_local_crops_loss": of_local} if n_local else {}),
        "teacher_entropy": entropy,
        "teacher_sharpness": math.log(len(teacher.bias_K)) - entropy,
        "prototype_use": prototypes.use(teacher),
        "feature_spread": spread_G.mean(),
    }


@functools.cache
def _patch_targets(masks: data.MaskConfig) -> tuple[Callable[[TeacherPass], Tree], Callable[..., jax.Array]]:
    """The targets of the masked patches, and their indices."""

    def masked(crops: Mapping[str, jax.Array]) -> dino.MaskedPatches:
        _, n_crops, n_patches = crops["masks"].shape
        count = int(data.mask_counts(masks, n_crops // 2, n_patches).sum())
        return jax.vmap(lambda x: dino.masked_patches(x, count))(crops["masks"])

    def targets(teacher: TeacherPass) -> Tree:
        index_GM, weight_GM = masked(teacher.crops)
        z_GME = teacher._head("ibot_head", teacher._pick(index_GM)) if index_GM.size else weight_GM[..., None]
        return {"z": z_GME, "weight": weight_GM, "index": index_GM}

    return targets, lambda crops: masked(crops).index_M


def _ibot(chunk: int, student: StudentPass) -> Term:
    """Each masked patch predicts the teacher's token for it (Zhou et al., "iBOT", 2022, equation 3)."""
    targets, value = student.targets, jnp.float32(0)
    if student.statistics is not None:
        z_GME = student._head("ibot_head", pick(student.global_features.patches, targets["index"]))
        ours, theirs, shares = (jax.lax.collapse(x, 0, 2) for x in (z_GME, targets["z"], targets["weight"]))
        weights = head.prototypes(student._weights["ibot_head"])
        value = prototypes.total_cross_entropy(ours, weights, theirs, student.statistics, shares / len(z_GME), chunk)
    return value, {"ibot_loss": value}


def _koleo(config: DinoConfig, set_size: int, student: StudentPass) -> Term:
    """Spreads the CLS tokens of each global view, within sets of images (Oquab et al., "DINOv2", 2024, section 4)."""
    cls_B2D = _by_image(student.global_features.cls, config.train.group_size)
    if len(cls_B2D) % set_size:  # Sets span devices. Each device then finds the same mean.
        cls_B2D = jax.lax.all_gather(cls_B2D, AXES, tiled=True)
    sets = cls_B2D.swapaxes(0, 1).reshape(-1, set_size, cls_B2D.shape[-1])
    value = jax.vmap(lambda x: koleo(x, config.dino.koleo_topk))(sets).mean()
    return value, {"koleo_loss": value}


def _all_patches(teacher: TeacherPass) -> jax.Array:
    return teacher.features.patches


def _gram(config: DinoConfig, network: Network, student: StudentPass) -> Term:
    """Holds the similarities between patches near those of an earlier teacher (DINOv3, equation 2)."""
    anchor_GCPD = student.targets
    if config.gram.has_own_teacher:
        with jax.named_scope("gram_teacher"):
            anchor_GCPD = network.features(student._weights["gram_teacher"], [View(student.crops["gram_crops"])])[
                0
            ].patches
    terms = gram_terms(config.gram, student.global_features.patches, anchor_GCPD, student.crops["masks"])
    return terms["gram_loss"], terms


def _by_image(x: jax.Array, group_size: int) -> jax.Array:
    """[G, V·B, D] to [G·B, V, D]."""
    return jax.lax.collapse(x.reshape(len(x), -1, group_size, x.shape[-1]).swapaxes(1, 2), 0, 2)
