# A workflow for GitHub Actions. It comments on each pull request that changes the fleet file, with what the edit
# changes and what the daemon would do. Copy it to .github/workflows, and see docs/how-to/review-an-edit.md.
name: Review the fleet file
on:
  pull_request:
    paths: [fleet.yaml]
permissions:
  contents: read
  pull-requests: write
jobs:
  review:
    # A runner that has `fleetup` and `gh` installed, and can reach the daemon.
    runs-on: [self-hosted]
    steps:
      - uses: actions/checkout@v4
        with: {ref: "${{ github.event.pull_request.base.sha }}", path: old, persist-credentials: false}
      - uses: actions/checkout@v4
        with: {path: new, persist-credentials: false}
      - name: Compare and plan
        env:
          SERVER: ${{ vars.FLEETUP_SERVER }}
          VIEWER_TOKEN: ${{ secrets.FLEETUP_VIEWER_TOKEN }}
        run: |
          fleetup diff old/fleet.yaml new/fleet.yaml -o markdown >comment.md
          echo >>comment.md
          printenv VIEWER_TOKEN | fleetup plan -f new/fleet.yaml --server "$SERVER" --token-file /dev/stdin -o markdown >>comment.md
      - name: Comment
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
        run: |
          [ -s comment.md ] || exit 0
          head -c 60000 comment.md | gh pr comment "$PULL_REQUEST" --body-file - --edit-last --create-if-none
