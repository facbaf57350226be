import pytest

from backtrail.study import running, worker


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """Jobs run in this process, which spares each the import of torch. Lists the names of those that ran."""
    names = []

    def run_jobs(jobs, side_by_side, **options):
        failed = {}
        for job in (job for job in jobs if not job.is_finished()):
            names.append(job.name)
            job.folder.mkdir(parents=True, exist_ok=True)
            if worker.main(job):
                failed[job] = "failed"
        return failed

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "run_jobs", run_jobs)
    return names
