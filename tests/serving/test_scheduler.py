from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.serving.scheduler import SHORT_TOKENS, Scheduler
from raytrainer.tasks.base import Prompt


def add(lanes, request, max_tokens, count=1):
    jobs = [GenerationRequest(Prompt([0], max_tokens), Sampler()) for _ in range(count)]
    lanes.add(request, jobs)
    return jobs


def test_one_request_holds_at_most_half_of_the_slots():
    lanes = Scheduler(slots=4)
    greedy, later = add(lanes, "greedy", 1000, count=10), add(lanes, "later", 1000)
    assert lanes.admit() == [greedy[0], *later, greedy[1]]


def test_a_late_request_waits_for_one_turn_of_the_others_and_not_for_all_their_choices():
    lanes = Scheduler(slots=2)
    for request in "abc":
        add(lanes, request, 1000, count=32)
    lanes.admit()
    add(lanes, "late", 1000)
    turns = []
    for _ in range(5):
        del lanes.running[next(iter(lanes.running))]
        turns += [lanes.running[sequence] for sequence in lanes.admit()]
    assert turns == ["c", "a", "b", "late", "c"] and len(lanes) == 4


def test_only_a_short_job_takes_an_express_slot_and_a_free_slot_goes_to_the_oldest():
    lanes = Scheduler(slots=2)
    long = [job for request in range(3) for job in add(lanes, request, SHORT_TOKENS + 1)]
    short = [job for request in "ab" for job in add(lanes, request, SHORT_TOKENS)]
    assert lanes.admit() == long[:2] + short[:1]
    del lanes.running[long[0]]
    assert lanes.admit() == long[2:]
