from kproxy.cli.main import main

raise SystemExit(main())
