"""A seeded server without a model. Each step is checked against its requests' own keys."""

import itertools
import random
from dataclasses import dataclass, field

import torch

from torch_sdpa_rocm import write_cache

from .checks import NAN
from .steps import assert_step_accurate

JUNK_ID = 10**6


@dataclass
class Request:
    prompt: int
    end: int
    pages: list = field(default_factory=list)
    rows: torch.Tensor = None  # [length, Hk, D + Dv]: the keys and values that the cache holds

    @property
    def length(self):
        return len(self.rows)


class Server:
    """Its tensors keep their shapes and addresses, so that one captured graph can run every step.

    `events` names what has happened, so that a test can see that a seed covers it all.
    """

    def __init__(self, seed, heads, dims, page_size, cache=None, is_latent=False, **options):
        self.random, self.dims, self.page_size = random.Random(seed), dims, page_size
        self.requests, self.events, self.options = [None] * 5, set(), options
        self.budget, most_pages = 160, -(-460 // page_size)
        width = dims[0] if is_latent else sum(dims)
        pool = torch.full([len(self.requests) * most_pages, heads[1], page_size, width], NAN)
        self.pool = pool.to(cache or torch.bfloat16)
        self.users = [0] * len(pool)
        self.query = torch.empty(self.budget, heads[0], dims[0], dtype=torch.bfloat16)
        self.new_rows = torch.empty(self.budget, heads[1], width, dtype=torch.bfloat16)
        self.slots = torch.empty(self.budget, dtype=torch.int64)
        self.table = torch.empty(len(self.requests), most_pages, dtype=torch.int32)
        self.lengths = torch.empty(len(self.requests), dtype=torch.int32)
        self.offsets = torch.empty(len(self.requests) + 1, dtype=torch.int32)
        self.output = self.query.new_empty(self.budget, heads[0], dims[1])
        self.logsumexp = torch.empty(heads[0], self.budget)
        self.is_latent = is_latent

    def _parts(self, rows):
        return rows[..., : self.dims[0]], rows[..., : self.dims[1]] if self.is_latent else rows[..., self.dims[0] :]  # fmt: skip

    def attend(self):
        """All that runs on the device in a step."""
        (key, value), caches = self._parts(self.new_rows), self._parts(self.pool)
        if self.is_latent:
            write_cache(key, None, caches[0], None, self.slots)
        else:
            write_cache(key, value, *caches, self.slots)
        torch.ops.sdpa_rocm.paged_attention.out(
            self.query,
            *caches,
            self.table,
            self.lengths,
            cu_seqlens_q=self.offsets,
            max_seqlen_q=self.budget,
            output=self.output,
            logsumexp=self.logsumexp,
            **self.options,
        )

    def _arrive(self):
        prompt = self.random.choice([3, 40, 200, 400]) + self.random.randrange(20)
        request = Request(prompt, prompt + self.random.randint(2, 9), rows=self.new_rows[:0])
        donor = self.random.choice(self.requests)
        shared = min(donor.length, prompt - 1) // self.page_size if donor else 0
        if shared:
            request.pages, request.rows = (
                donor.pages[:shared],
                donor.rows[: shared * self.page_size],
            )
            for page in request.pages:
                self.users[page] += 1
            self.events.add("shared prefix")
        return request

    def _keep(self, request, length):
        """Freed pages, and the slots of rejected tokens, are filled with NaN."""
        bits, nan = self.pool.view(torch.uint8), torch.tensor([NAN]).to(self.pool.dtype)
        spoiled = nan.view(torch.uint8).repeat(self.pool.shape[3])
        request.rows = request.rows[:length]
        while len(request.pages) > -(-length // self.page_size):
            self.users[page := request.pages.pop()] -= 1
            if not self.users[page]:
                bits[page] = spoiled
                self.events.add("freed page")
        if length % self.page_size:
            bits[request.pages[-1], :, length % self.page_size :] = spoiled

    def _slot_of(self, request, position):
        if position == len(request.pages) * self.page_size:
            page = self.random.choice([page for page, users in enumerate(self.users) if not users])
            self.users[page] = 1
            request.pages.append(page)
        return (
            request.pages[position // self.page_size] * self.page_size + position % self.page_size
        )

    def schedule(self):
        """Fills the tensors for the next step."""
        for place, request in enumerate(self.requests):
            if request is None and self.random.random() < 0.5:
                self.requests[place] = self._arrive()
        self.new_rows.normal_()
        self.table.fill_(JUNK_ID)
        self.counts, slots = [], []
        for place, request in enumerate(self.requests):
            count = 0
            if request is None:
                self.events.add("idle slot")
            else:
                left = request.prompt - request.length
                wanted = left if left > 0 else self.random.choice([1, 1, 4])
                count = min(wanted, self.budget - len(slots) - self.random.randrange(2), 150)
                count = max(count, 0)
                self.events.add(
                    "chunk" if 0 < count < left else "draft" if count > 1 > left else ""
                )
                stored = self.new_rows[len(slots) : len(slots) + count].to(self.pool.dtype)
                slots += [self._slot_of(request, request.length + row) for row in range(count)]
                request.rows = torch.cat([request.rows, stored.bfloat16()])
                self.table[place, : len(request.pages)] = torch.tensor(request.pages)
            self.counts.append(count)
        self.slots.copy_(torch.tensor(slots + [-1] * (self.budget - len(slots))))
        self.offsets.copy_(torch.tensor([0, *itertools.accumulate(self.counts)]))
        self.lengths.copy_(torch.tensor([each.length if each else 0 for each in self.requests]))
        self.query.normal_()
        for tensor in (self.query[len(slots) :], self.output, self.logsumexp):
            tensor.fill_(NAN)

    def check_and_retire(self):
        def dense(place):
            return self._parts(self.requests[place].rows.transpose(0, 1)[None])

        results = self.output, self.logsumexp
        assert_step_accurate(results, self.query, self.offsets.tolist(), dense, **self.options)
        for place, (request, count) in enumerate(zip(self.requests, self.counts, strict=True)):
            if count > 1 and request.length - count >= request.prompt:
                self._keep(request, request.length - self.random.randrange(count))
            if request and request.length >= request.end:
                self._keep(request, 0)
                self.requests[place] = None
