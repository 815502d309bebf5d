from smokehouse.cli.main import main

raise SystemExit(main())
